description: Four skills on a chat model
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [assistant]
settings: {train_size: 400, test_size: 100}
score_when: end
methods:
  - seq-lora
  - routed
  - generative-replay
  - {label: mtl-lora, method: mtl, options: {weights: lora}}
  - anchored
  - o-lora
  - sparta
  - cp-rank
  - inf-lora
