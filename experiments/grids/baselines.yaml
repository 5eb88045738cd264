description: Every other method and preset beside plain LoRA on the first standard order, at its defaults but for EWC's rows
model: google-t5/t5-small
task_names: false
streams: [standard-1]
settings: {train_size: 1000, test_size: 500}
methods:
  - seq-lora
  - inc-lora
  - lora-replay
  - sparta-replay
  - o-lora-migu
  - cp-rank-no-op
  - sapt
  - l2p
  - prog-prompt
  - lfpt5
  - mtl
  - per-task
  - seq-ft
  - replay
  - {method: ewc, options: {fisher_rows: 100}}  # as in its trials
  - lwf
