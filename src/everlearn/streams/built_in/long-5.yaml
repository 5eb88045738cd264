description: Fifteen classification tasks, O-LoRA's order 5
tasks:
  - benchmark: multirc
  - benchmark: boolqa
  - benchmark: wic
  - benchmark: mnli
  - benchmark: cb
  - benchmark: copa
  - benchmark: qqp
  - benchmark: rte
  - benchmark: imdb
  - benchmark: sst-2
  - benchmark: dbpedia
  - benchmark: agnews
  - benchmark: yelp
  - benchmark: amazon
  - benchmark: yahoo
