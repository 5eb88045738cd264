description: Two classification tasks on a decoder, beside the untrained model
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [../streams/two-tasks.yaml]
settings: {train_size: 500, test_size: 300}
forward_transfer: true
methods: [sparta, cp-rank, seq-lora, anchored, routed]
