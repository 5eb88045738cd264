description: Ten months of 50 facts on a chat model
model: HuggingFaceTB/SmolLM2-135M-Instruct
streams: [facts]
score_when: end
methods: [routed]
