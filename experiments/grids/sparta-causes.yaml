description: Where SPARTA's forgetting comes from, on development rows
model: google-t5/t5-small
task_names: false
dev: true
streams: [standard-1]
settings: {train_size: 1000, test_size: 500, lr: 0.001}
methods:
  - seq-lora
  - sparta
  - {label: sparta plain gate, method: sparta, options: {gate: plain}}
  - {label: sparta strong restoration, method: sparta, options: {restore: 0.1, restore_every: 10}}
  - {label: sparta all layers 1e-4, method: sparta, options: {targets: all}, settings: {lr: 0.0001}}
  - {label: seq-lora all layers 1e-4, method: seq-lora, options: {targets: all, scale: 2}, settings: {lr: 0.0001}}
