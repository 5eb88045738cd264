description: Four text classification tasks, O-LoRA's order 2
tasks:
  - benchmark: dbpedia
  - benchmark: amazon
  - benchmark: agnews
  - benchmark: yahoo
