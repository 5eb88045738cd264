description: Generative replay against joint training with the same adapter and rate, on development rows
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
dev: true
streams: [assistant]
settings: {train_size: 400, test_size: 100, lr: 0.00089}
score_when: end
methods:
  - generative-replay
  - {label: mtl-lora, method: mtl, options: {weights: lora, targets: all, rank: 16, scale: 2}}
