description: Generative replay that trains all weights, on the first two runs of standard.yaml
model: google-t5/t5-small
task_names: false
runs:
  - {stream: standard-1, seed: 0}
  - {stream: standard-2, seed: 1}
settings: {train_size: 1000, test_size: 500}
score_when: end
methods:
  - {label: seq-ft-generative-replay, method: seq-ft, options: {generative_replay: 400}, settings: {lr: 0.001}}
