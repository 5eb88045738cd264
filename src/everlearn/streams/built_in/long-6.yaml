description: Fifteen classification tasks, O-LoRA's order 6
tasks:
  - benchmark: yelp
  - benchmark: amazon
  - benchmark: mnli
  - benchmark: cb
  - benchmark: copa
  - benchmark: qqp
  - benchmark: rte
  - benchmark: imdb
  - benchmark: sst-2
  - benchmark: dbpedia
  - benchmark: agnews
  - benchmark: yahoo
  - benchmark: multirc
  - benchmark: boolqa
  - benchmark: wic
