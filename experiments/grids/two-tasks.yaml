description: Every baseline on two short classification tasks, beside the untrained model
model: google-t5/t5-small
task_names: false
streams: [../streams/two-tasks.yaml]
settings: {train_size: 400, test_size: 150, schedule: constant}
forward_transfer: true
methods:
  - seq-lora
  - {method: o-lora-migu, settings: &common {lr: 0.001}}
  - sapt
  # In 50 steps a prompt learns only the form of an answer, so these get 200.
  - {method: l2p, settings: &longer {epochs: 2, batch_size: 4, lr: 0.92, schedule: linear}}
  - {method: prog-prompt, settings: *longer}
  - {method: lfpt5, settings: *longer, options: {length: 30}}
  - {method: seq-ft, settings: &full {lr: 0.0001}}
  - {method: replay, settings: *full}
  - {method: ewc, settings: *full, options: {penalty: 400}}
  - {method: lwf, settings: *full}
  - {method: per-task, settings: *full}
  - {method: mtl, settings: *full}
  - {label: per-task-lora, method: per-task, options: {weights: lora}, settings: *common}
  - {label: mtl-lora, method: mtl, options: {weights: lora}, settings: *common}
