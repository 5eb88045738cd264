description: SPARTA and CP-Rank with generative replay, against the same with 2% of the real rows stored
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [assistant]
settings: {train_size: 400, test_size: 100}
score_when: end
methods:
  - sparta-generative-replay
  - cp-rank-generative-replay
  - sparta-replay
  - {label: cp-rank-replay, method: cp-rank, options: {replay: 0.02}}
