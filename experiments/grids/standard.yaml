description: The main methods and joint training on the three standard orders, each order with a seed of its own
model: google-t5/t5-small
task_names: false
runs:
  - {stream: standard-1, seed: 0}
  - {stream: standard-2, seed: 1}
  - {stream: standard-3, seed: 2}
settings: {train_size: 1000, test_size: 500}
trials: 4
methods:
  - {method: anchored, search: {strength: [3, 10, 30, 1]}}
  - {method: routed, search: {lr: [1, 2, 0.3, 0.6]}}
  - {method: sparta, search: {lr: [1, 0.3, 0.1, 3]}}
  - {method: cp-rank, search: {penalty: [0.02, 0.1, 0.005, 0.5]}}
  - {method: o-lora, search: {penalty: [0.5, 0.05, 0.005, 5]}}
  - {method: seq-lora, search: {lr: [1, 0.3, 0.1, 3]}}
  - {label: mtl-lora, method: mtl, options: {weights: lora}, search: {lr: [1, 3, 0.3, 2]}}
  - {method: mtl, search: {lr: [1, 3, 0.3, 10]}}
