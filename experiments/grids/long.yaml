description: Fifteen tasks, at each method's defaults
model: google-t5/t5-small
task_names: false
streams: [long-4]
settings: {train_size: 500, test_size: 200}
methods: [generative-replay, anchored, routed, routed-full, inf-lora, gain-lora, sparta, cp-rank, o-lora, seq-lora]
