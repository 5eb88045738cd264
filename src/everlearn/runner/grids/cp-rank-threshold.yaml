description: CP-Rank's similarity threshold, with and without its penalty
recipe: cp-rank
streams: [standard-1, standard-2, standard-3]
options: {threshold: [0.001, 0.005, 0.01, 0.05, 0.1, 0.5], interval: 50}
methods:
  - cp-rank
  - cp-rank-no-op
