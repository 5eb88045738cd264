description: Four text classification tasks, O-LoRA's order 3
tasks:
  - benchmark: yahoo
  - benchmark: amazon
  - benchmark: agnews
  - benchmark: dbpedia
