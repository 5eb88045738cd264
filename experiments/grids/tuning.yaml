description: The trials that chose the defaults, on development rows
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
methods:
  - {method: anchored, settings: &rates {lr: [0.003, 0.001]}}
  - {method: sparta, settings: *rates}
  - {method: o-lora, settings: *rates}
  - {method: cp-rank, settings: *rates, options: {penalty: 0.02}}
  - {method: routed, settings: *rates}
  - {method: seq-lora, settings: *rates}
  # Each method's third trial was chosen after its first two.
  - {label: anchored lr=0.008, method: anchored, settings: {lr: 0.008}}
  - {label: sparta lr=0.003 restore=0.1 restore_every=10, method: sparta, settings: &fast {lr: 0.003}, options: {restore: 0.1, restore_every: 10}}
  - {label: o-lora lr=0.003 penalty=5, method: o-lora, settings: *fast, options: {penalty: 5}}
  - {label: cp-rank lr=0.003 penalty=0.1, method: cp-rank, settings: *fast, options: {penalty: 0.1}}
  - {label: routed lr=0.008, method: routed, settings: {lr: 0.008}}
  - {label: seq-lora lr=0.0003, method: seq-lora, settings: {lr: 0.0003}}
  # A fourth for the two whose best rate was the highest tried.
  - {label: o-lora lr=0.008, method: o-lora, settings: {lr: 0.008}}
  - {label: cp-rank lr=0.008 penalty=0.1, method: cp-rank, settings: {lr: 0.008}, options: {penalty: 0.1}}
