description: Generative replay at its defaults, against joint training with the same adapter and rate
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [assistant, ../streams/assistant-reversed.yaml]
settings: {train_size: 400, test_size: 100}
score_when: end
methods:
  - generative-replay
  - {label: mtl-lora, method: mtl, options: {weights: lora, targets: all, rank: 16, scale: 2}, settings: {lr: 0.00089}}
