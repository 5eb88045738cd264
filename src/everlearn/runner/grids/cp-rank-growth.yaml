description: growing a rank by one against doubling it
recipe: cp-rank
streams: [standard-1, standard-2, standard-3]
options: {growth: [add, double], interval: 50}
methods:
  - cp-rank
  - cp-rank-no-op
