description: CP-Rank's published recipe and prompts, with no trial on the model
model: google-t5/t5-base
recipe: cp-rank
task_names: true
streams: [standard-1]
settings: {train_size: 2000, test_size: 500}
score_when: end
methods: [seq-lora, o-lora, sparta, cp-rank]
