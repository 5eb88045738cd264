description: A shortened TRACE on a decoder, with general ability before and after
model: HuggingFaceTB/SmolLM2-135M-Instruct
task_names: false
streams: [../streams/short-trace.yaml]
settings: {train_size: 96, test_size: 40, epochs: 1, batch_size: 4, max_length: 256}
score_when: end
suite: [mmlu, bbh, gsm8k, agieval]
suite_size: 100
suite_when: end
methods:
  - {label: routed, method: routed, options: {targets: qv}, settings: {lr: 8.889e-4}}
  - seq-lora
  - {label: anchored, method: anchored, options: {rehearsal: 0}}
  - sparta
