description: The main methods and joint training at their defaults, each standard order with a seed of its own
model: google-t5/t5-small
task_names: false
runs:
  - {stream: standard-1, seed: 0}
  - {stream: standard-2, seed: 1}
  - {stream: standard-3, seed: 2}
settings: {train_size: 1000, test_size: 500}
methods:
  - generative-replay
  - anchored
  - routed
  - routed-full
  - inf-lora
  - gain-lora
  - ella
  - n-lora
  - osft
  - o-lora
  - cp-rank
  - sparta
  - cp-rank-anchored
  - sparta-anchored
  - seq-lora
  - {label: mtl-lora, method: mtl, options: {weights: lora}}
  - mtl
