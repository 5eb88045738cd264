description: the steps between CP-Rank's checks for growth
recipe: cp-rank
streams: [standard-1, standard-2, standard-3]
options: {interval: [50, 60, 70, 80, 90]}
methods:
  - cp-rank
  - cp-rank-no-op
