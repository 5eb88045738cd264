description: What moves each method's forgetting, on development rows. A variant differs from the defaults as its label says
model: google-t5/t5-small
task_names: false
dev: true
streams: [standard-1]
settings: {train_size: 1000, test_size: 500}
score_when: end
methods:
  - {method: anchored, options: {strength: [1, 3, 10]}}
  - sparta
  - {label: sparta gate=plain, method: sparta, options: {gate: plain}}
  - {label: sparta restore=0.1 restore_every=10, method: sparta, options: {restore: 0.1, restore_every: 10}}
  - cp-rank
  - {label: cp-rank penalty=1, method: cp-rank, options: {penalty: 1}}
  - {label: cp-rank threshold=0.1, method: cp-rank, options: {threshold: 0.1}}
  - seq-lora
  - {label: sparta targets=all lr=0.0001, method: sparta, options: &all {targets: all}, settings: &slow {lr: 0.0001}}
  - {label: seq-lora targets=all lr=0.0001, method: seq-lora, options: *all, settings: *slow}
  - {label: sparta targets=all, method: sparta, options: *all}
  - {label: cp-rank targets=all, method: cp-rank, options: *all}
  - {label: anchored targets=all, method: anchored, options: *all}
  - o-lora
  - {label: o-lora targets=all, method: o-lora, options: *all}
  - routed
  - {label: routed targets=all, method: routed, options: *all}
