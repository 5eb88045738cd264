description: Other readings of SPARTA, on the rows of tuning.yaml. It needs pip install ./experiments/ideas
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
score_when: end
methods:
  - {label: seq-lora lr=0.001, method: seq-lora, settings: {lr: 0.001}}
  - {label: sparta lr=0.001, method: sparta, settings: {lr: 0.001}}
  - {method: sparta-frozen-high, settings: &rates {lr: [0.001, 0.003]}}
  - {method: sparta-as-coded, settings: *rates}
