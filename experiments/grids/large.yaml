description: The papers' own model on a fraction of their rows, at each method's defaults
model: google-t5/t5-large
task_names: false
streams: [standard-1]
settings: {train_size: 1000, test_size: 300, max_length: 192}
score_when: end
methods: [anchored, cp-rank]
