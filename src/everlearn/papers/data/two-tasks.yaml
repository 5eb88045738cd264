description: The first two tasks of the first standard order
tasks:
  - benchmark: dbpedia
  - benchmark: amazon
