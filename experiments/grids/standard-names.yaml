description: The runs of standard.yaml, with each task's name in its prompts, as in the papers
model: google-t5/t5-small
task_names: true
runs:
  - {stream: standard-1, seed: 0}
  - {stream: standard-2, seed: 1}
  - {stream: standard-3, seed: 2}
settings: {train_size: 1000, test_size: 500}
score_when: end
methods: [seq-lora, cp-rank]
