description: Two classification tasks on a decoder, beside the untrained model
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [../streams/two-tasks.yaml]
settings: {train_size: 128, test_size: 60, schedule: constant}
forward_transfer: true
methods: [sparta, {method: cp-rank, options: {penalty: 0.02}}]
