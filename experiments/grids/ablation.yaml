description: SPARTA's rows E1, E4, E7 and E8, and CP-Rank with and without its penalty
model: google-t5/t5-small
task_names: false
streams: [standard-1]
settings: {train_size: 1000, test_size: 500}
methods:
  - {label: E1 seq-lora, method: seq-lora}
  - {label: E4 both branches, method: sparta, options: {restore: 0, router: none, orthogonality: 0}}
  - {label: E7 router, method: sparta, options: {orthogonality: 0}}
  - {label: E8 whole, method: sparta}
  - {label: cp-rank with penalty, method: cp-rank}
  - {label: cp-rank without, method: cp-rank-no-op}
