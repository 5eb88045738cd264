# FP and AP as the papers report them: a list has one figure for each order, and a number is the mean over all of them.
rows_a_task:
  standard: 4,000 to 14,000
  long: 250 to 14,000
  trace: 5,000
orders:
  standard: [standard-1, standard-2, standard-3]
  long: [long-4, long-5, long-6]
  trace: [trace]
papers:
  SPARTA: "Spectral Disentanglement: Rank-Aware Task Adaptation for Rehearsal-free Continual Learning in LLMs"
  CP-Rank: "Combating the Generalization-Forgetting Trade-off in Continual Learning: A Cautious Passive Low-Rank Approach"
sources:
  - paper: SPARTA
    model: T5-large
    fp:
      seq-lora: {standard: [72.1, 66.8, 73.3], long: [66.4, 63.9, 19.5], trace: 12.1}
      inc-lora: {standard: [66.5, 64.6, 66.1], long: [59.1, 60.7, 59.4]}
      lora-replay: {standard: [74.0, 73.1, 73.0], long: [74.2, 72.7, 73.9], trace: 34.0}
      l2p: {standard: [60.3, 61.7, 61.1], long: [57.5, 53.8, 56.9]}
      lfpt5: {standard: [67.6, 72.6, 77.9], long: [70.4, 68.2, 69.1]}
      prog-prompt: {standard: [75.2, 75.0, 75.1], long: [78.0, 77.7, 77.9]}
      o-lora: {standard: [73.2, 72.4, 70.4], long: [69.9, 68.5, 65.3]}
      o-lora-migu: {standard: [73.5, 71.4, 70.0], long: [65.4, 65.2, 65.2]}
      sapt: {long: [83.4, null, 80.6]}
      sparta: {standard: [73.7, 70.5, 73.8], long: [71.5, 70.5, 68.0], trace: 16.7}
      sparta-replay: {standard: [77.0, 75.6, 75.2], long: [75.6, 73.2, 74.1], trace: 36.5}
      mtl: {standard: 80.0, long: 76.5, trace: 39.8}
    ap:
      seq-lora: {standard: 76.7, long: 73.3, trace: 44.5}
      inc-lora: {standard: 68.1, long: 66.3}
      lora-replay: {standard: 76.6, long: 75.4, trace: 46.8}
      o-lora: {standard: 74.4, long: 70.3}
      o-lora-migu: {standard: 73.9, long: 68.0}
      sparta: {standard: 74.8, long: 71.8, trace: 41.3}
      sparta-replay: {standard: 76.5, long: 74.7, trace: 45.2}
  - paper: CP-Rank
    model: T5-large
    fp:
      seq-ft: {standard: [18.9, 24.9, 41.7], long: [7.4, 7.3, 7.4]}
      seq-lora: {standard: [39.5, 31.9, 46.6], long: [4.9, 3.5, 4.2]}
      inc-lora: {standard: [63.4, 62.2, 65.1], long: [63.0, 57.9, 60.4]}
      replay: {standard: [50.3, 52.0, 56.6], long: [54.5, 54.3, 53.5]}
      ewc: {standard: [46.3, 45.3, 52.1], long: [44.9, 44.0, 45.4]}
      lwf: {standard: [52.7, 52.9, 48.4], long: [49.7, 42.8, 46.9]}
      l2p: {standard: [59.0, 60.5, 59.9], long: [57.7, 53.6, 56.6]}
      lfpt5: {standard: [66.6, 71.2, 76.2], long: [69.8, 67.2, 69.2]}
      prog-prompt: {standard: [76.1, 76.0, 76.3], long: [78.7, 78.8, 77.8]}
      o-lora: {standard: [74.9, 75.3, 75.9], long: [70.5, 65.5, 70.5]}
      cp-rank-no-op: {standard: [72.8, 73.7, 70.7], long: [63.2, 65.2, 62.1]}
      cp-rank: {standard: [77.3, 77.1, 76.0], long: [69.9, 69.2, 71.5]}
      per-task: {standard: 70.0, long: 78.1}
      mtl: {standard: 80.0, long: 76.3}
  - paper: CP-Rank
    model: T5-base
    fp:
      o-lora: {standard: [72.9, 72.3, 72.6]}
      cp-rank: {standard: [74.0, 72.7, 72.1]}
      mtl: {standard: 78.3}
  - paper: SPARTA
    model: LLaMA2-7B
    fp:
      seq-lora: {standard: 74.9, long: 73.7, trace: 64.1}
      lora-replay: {standard: 79.2, long: 80.0, trace: 71.9}
      o-lora: {standard: 76.4, long: 67.9, trace: 35.0}
      sparta: {standard: 79.8, long: 76.9, trace: 66.0}
      sparta-replay: {standard: 80.0, long: 81.8, trace: 73.1}
      mtl: {standard: 83.6, long: 85.1, trace: 80.8}
  - paper: SPARTA
    model: LLaMA3.1-8B
    fp:
      seq-lora: {standard: 79.6, long: 74.8, trace: 65.1}
      lora-replay: {standard: 80.3, long: 82.0, trace: 78.7}
      o-lora: {standard: 72.3, long: 71.4, trace: 36.7}
      sparta: {standard: 80.9, long: 80.0, trace: 72.7}
      sparta-replay: {standard: 80.8, long: 82.2, trace: 77.6}
      mtl: {standard: 84.2, long: 86.6, trace: 81.4}
  - paper: SPARTA
    model: Qwen2.5-7B
    fp:
      seq-lora: {standard: 78.8, long: 79.9, trace: 65.1}
      lora-replay: {standard: 80.5, long: 83.1, trace: 75.7}
      sparta: {standard: 79.4, long: 80.5, trace: 70.4}
      sparta-replay: {standard: 80.3, long: 83.2, trace: 77.3}
cautions:
  trace: >-
    Three TRACE test files in the code of SPARTA's authors begin with their whole training set. If the paper used
    those files, its TRACE figures mostly measure training rows.
