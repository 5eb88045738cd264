description: Which layers routed should adapt on a decoder, on development rows
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
dev: true
streams: [../streams/two-skills.yaml]
settings: {train_size: 400, test_size: 100}
score_when: end
methods:
  - {label: routed targets=qv, method: routed, options: {targets: qv}}
  - {label: routed targets=all lr_scale=0.33, method: routed, options: {targets: all}, settings: {lr_scale: 0.33}}
  - {label: routed targets=all, method: routed, options: {targets: all}}
