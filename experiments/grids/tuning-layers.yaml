description: routed and anchored with LoRAs on every linear layer, on the rows of tuning.yaml
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
methods:
  - {label: routed targets=all lr=0.003, method: routed, settings: {lr: 0.003}, options: &all {targets: all}}
  - {label: routed targets=all lr=0.001, method: routed, settings: {lr: 0.001}, options: *all}
  - {label: anchored targets=all lr=0.003, method: anchored, settings: {lr: 0.003}, options: *all}
