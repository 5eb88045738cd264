description: Fifteen classification tasks, O-LoRA's order 4
tasks:
  - benchmark: mnli
  - benchmark: cb
  - benchmark: wic
  - benchmark: copa
  - benchmark: qqp
  - benchmark: boolqa
  - benchmark: rte
  - benchmark: imdb
  - benchmark: yelp
  - benchmark: amazon
  - benchmark: sst-2
  - benchmark: dbpedia
  - benchmark: agnews
  - benchmark: multirc
  - benchmark: yahoo
