description: The first and the last task of standard-1
tasks:
  - benchmark: dbpedia
  - benchmark: agnews
