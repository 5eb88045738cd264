description: Four text classification tasks, O-LoRA's order 1
tasks:
  - benchmark: dbpedia
  - benchmark: amazon
  - benchmark: yahoo
  - benchmark: agnews
