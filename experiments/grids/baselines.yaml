description: Every other method and preset on the first standard order, with the rows and trials of standard.yaml
model: google-t5/t5-small
task_names: false
streams: [standard-1]
settings: {train_size: 1000, test_size: 500}
trials: 4
methods:
  - {method: lfpt5, search: {lr: [1, 3, 0.3, 10]}}
  - {method: sapt, search: {penalty: [0.1, 1, 10, 0.01]}}
  - {method: l2p, search: {lr: [1, 3, 0.3, 10]}}
  - {method: prog-prompt, search: {lr: [1, 3, 0.3, 10]}}
  - {method: seq-ft, search: {lr: [1, 3, 0.3, 10]}}
  - {method: replay, search: {lr: [1, 3, 0.3, 10]}}
  - {method: per-task, search: {lr: [1, 3, 0.3, 10]}}
  - {method: ewc, search: {penalty: [400, 20000, 1000000, 4000]}}
  - {method: lwf, search: {penalty: [1, 0.3, 3, 0.1]}}
  - {method: inc-lora, search: {lr: [1, 0.3, 0.1, 3]}}
  - {method: lora-replay, search: {lr: [1, 0.3, 0.1, 3]}}
  - {method: sparta-replay, search: {lr: [1, 0.3, 0.1, 3]}}
  - {method: o-lora-migu, search: {penalty: [0.5, 0.05, 0.005, 5]}}
  - {method: cp-rank-no-op, search: {lr: [1, 0.3, 0.1, 3]}}
