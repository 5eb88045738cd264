description: The papers' own model on a fraction of their rows, at each method's defaults
model: google-t5/t5-large
task_names: false
streams: [standard-1]
settings: {train_size: 2000, test_size: 1000, batch_size: 16}
methods: [anchored, cp-rank]
