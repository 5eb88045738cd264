description: Ten months of 50 facts on a chat model
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [facts]
score_when: end
methods:
  - routed
  - anchored
  - {label: anchored-all, method: anchored, options: {targets: all, rehearsal: 0}, settings: {lr: 0.003}}  # routed's adapter and rate
