description: A shortened TRACE on a decoder, with general ability before and after
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [../streams/short-trace.yaml]
settings: {train_size: 200, test_size: 60, epochs: 2, max_length: 512}
suite: [mmlu, bbh, gsm8k, agieval]
suite_size: 200
suite_when: end
methods: [routed, anchored, sparta, seq-lora]
