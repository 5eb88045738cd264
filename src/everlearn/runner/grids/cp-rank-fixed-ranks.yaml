description: CP-Rank against IncLoRA and O-LoRA at fixed ranks
recipe: cp-rank
streams: [standard-1, standard-2, standard-3]
options: {interval: 50}
methods:
  - {method: inc-lora, options: {rank: [2, 4, 8, 16]}}
  - {method: o-lora, options: {rank: [2, 4, 8, 16]}}
  - cp-rank
