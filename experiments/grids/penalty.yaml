description: CP-Rank with the penalty that two-topics.yaml favours, on the rows of standard.yaml
model: google-t5/t5-small
task_names: false
runs:
  - {stream: standard-1, seed: 0}
  - {stream: standard-2, seed: 1}
  - {stream: standard-3, seed: 2}
settings: {train_size: 1000, test_size: 500}
methods:
  - {label: cp-rank penalty=1, method: cp-rank, options: {penalty: 1}}
