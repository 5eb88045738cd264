description: SPARTA and CP-Rank on the order where each lost most of one task, on development rows, for experiments/causes.py
model: google-t5/t5-small
task_names: false
dev: true
runs: [{stream: standard-3, seed: 2}]
settings: {train_size: 1000, test_size: 300}
score_when: end
methods: [cp-rank, sparta]
