description: the rank of CP-Rank's first task
recipe: cp-rank
streams: [standard-1, standard-2, standard-3]
options: {rank: [2, 4, 8, 16], interval: 50}
methods:
  - cp-rank
