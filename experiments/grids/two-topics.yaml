description: What moves SPARTA's and CP-Rank's forgetting, on development rows. A variant differs from the defaults as its label says
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/topics.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
methods:
  - {method: seq-lora, settings: {lr: [0.001, 0.003]}}
  - {method: cp-rank, settings: {lr: [0.001, 0.003]}}
  - {method: sparta, settings: {lr: [0.0003, 0.001]}}
  - {label: seq-lora targets=all, method: seq-lora, options: {targets: all}}
  - {label: cp-rank targets=all, method: cp-rank, options: {targets: all}}
  - {label: sparta targets=all, method: sparta, options: {targets: all}}
  - {label: cp-rank penalty=1, method: cp-rank, options: {penalty: 1}}
  - {label: cp-rank max_rank=1, method: cp-rank, options: {max_rank: 1}}
  - {label: sparta gate=plain, method: sparta, options: {gate: plain}}
  - {label: sparta restore=0.1 restore_every=10, method: sparta, options: {restore: 0.1, restore_every: 10}}
