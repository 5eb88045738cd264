description: Four trials for each newer rival, on the rows of tuning.yaml
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
score_when: end
methods:
  - {method: osft, settings: {lr: [0.0001, 0.0003]}, options: {frozen: [0.5, 0.8]}}
  - {method: gain-lora, settings: &rates {lr: [0.001, 0.003]}, options: &energies {energy: [0.995, 0.9999]}}
  - {method: inf-lora, settings: *rates, options: *energies}
  - {method: ella, settings: *rates, options: {penalty: [30000, 300]}}
  - {method: n-lora, settings: *rates, options: {penalty: [0.4, 0.04]}}
