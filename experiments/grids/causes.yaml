description: One change at a time to SPARTA and CP-Rank on their worst order, on development rows. It needs pip install ./experiments/ideas
model: google-t5/t5-small
task_names: false
dev: true
runs: [{stream: standard-3, seed: 2}]
settings: {train_size: 1000, test_size: 300}
score_when: end
methods:
  - seq-lora
  - cp-rank
  - sparta
  - {label: cp-rank side=input, method: cp-rank-readings, options: {side: input}}
  - {label: cp-rank side=input project, method: cp-rank-readings, options: {side: input, project: true}}
  - {label: cp-rank project, method: cp-rank-readings, options: {project: true, penalty: 0}}
  - {label: cp-rank ridge=0.01, method: cp-rank-readings, options: {ridge: 0.01}}
  - {label: cp-rank lr=0.001, method: cp-rank, settings: {lr: 0.001}}
  - {label: cp-rank max_rank=1, method: cp-rank, options: {max_rank: 1}}
  - cp-rank-no-op
  - {label: sparta lr=0.003, method: sparta-held, settings: {lr: 0.003}, options: {later: [0, 0.1]}}
  - {label: sparta lr=0.003 later=0 grow, method: sparta-held, settings: {lr: 0.003}, options: {later: 0, grow: true, size: [1, 4]}}
