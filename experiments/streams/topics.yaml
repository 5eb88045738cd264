description: The last two tasks of standard-3, which ask one question and have different labels
tasks:
  - benchmark: agnews
  - benchmark: dbpedia
