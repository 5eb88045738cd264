description: the ranks of SPARTA's two branches, around its default of 2 and 8
recipe: sparta
streams: [standard-1, standard-2, standard-3]
methods:
  - {method: sparta, options: {low_rank: [1, 2, 4], high_rank: [8, 16]}}
