description: Ways to train every linear layer, on the rows of tuning.yaml. It needs pip install ./experiments/ideas
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
score_when: end
methods:
  - {method: anchored-weights, settings: {lr: 0.001}, options: {strength: [3, 300]}}
  - {method: merged-by-moments, settings: {lr: 0.001}, options: {origin: [base, merged]}}
  - {method: routed-full, settings: {lr: [0.0005, 0.001]}}
  - {label: routed-full lr=0.001 rank=128, method: routed-full, settings: {lr: 0.001}, options: {rank: 128}}
