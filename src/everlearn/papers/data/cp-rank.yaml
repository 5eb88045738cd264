defaults: {paper: CP-Rank, recipe: cp-rank, model: T5-large}

# Definitions that the items below share.
shared:
  - &inc-lora {title: IncLoRA, method: inc-lora}
  - &o-lora {title: O-LoRA, method: o-lora}
  # The default thresholds are spelled out, so that the sweeps share these runs.
  - &cp-rank {title: CP-Rank, method: cp-rank, options: {threshold: 0.001}}
  - &no-op {title: CP-Rank without OP, method: cp-rank-no-op, options: {threshold: 0.5}}
  - &per-task {title: PerTaskFT, method: per-task, recipe: null}
  - &mtl {title: MTL, method: mtl, recipe: null}
  - &standard-orders {each: {streams: [standard-1, standard-2, standard-3]}, title: [Order 1, Order 2, Order 3]}
  - &standard-mean {title: Standard, streams: [standard-1, standard-2, standard-3]}
  - &thresholds {each: {threshold: [0.001, 0.005, 0.01, 0.05, 0.1, 0.5]}}
  - &intervals {each: {interval: [50, 60, 70, 80, 90]}}
  - &later-orders {streams: [standard-2, standard-3, long-5, long-6]}
  - &finer-steps {threshold: [0.005, 0.05, 0.1], interval: [60, 80]}
  - &mean-rank {title: Mean rank, measure: cost, of: mean_rank}
  - &ranks-by-layer
    chart: ranks
    rows: [*cp-rank, *no-op]
    columns: [*mean-rank]
    published: [[3], [4]]
    notes:
      - The figure shows CP-Rank with OP. The paper has three such figures, and ours are of the three standard orders.
      - The paper's mean ranks are those of its Table 3.

items:
  table-1:
    title: Main results
    published: main
    rows:
      - {title: SeqFT, method: seq-ft, recipe: null}
      - {title: SeqLoRA, method: seq-lora}
      - *inc-lora
      - {title: Replay, method: replay, recipe: null}
      - {title: EWC, method: ewc, recipe: null}
      - {title: LwF, method: lwf, recipe: null}
      - {title: L2P, method: l2p, recipe: null}
      - {title: LFPT5, method: lfpt5, recipe: null}
      - *o-lora
      - *no-op
      - *cp-rank
      - {title: ProgPrompt, method: prog-prompt, recipe: null}
      - *per-task
      - *mtl
    columns:
      - *standard-orders
      - *standard-mean
      - {each: {streams: [long-4, long-5, long-6]}, title: [Order 4, Order 5, Order 6]}
      - {title: Long, streams: [long-4, long-5, long-6]}
    plotted: [Standard, Long]
    paper_scale_only: *later-orders
    notes: ["Methods that train all weights or soft prompts have our default settings, since the recipe is for adapters."]

  table-2:
    title: Maths
    measure: task
    format: "{:.2f}"
    rows: [*o-lora, *cp-rank, *per-task, *mtl]
    columns:
      - {title: GSM8K, of: gsm8k-b}
      - {title: MATH, of: math-b}
      - {title: Average, of: {gsm8k-b: 1319, math-b: 5000}}
    parts:
      - title: GSM8K first
        streams: math-1
        published: [[0.23, 1.6, 1.32], [1.1, 2.38, 2.23], [null, null, 3.63], [null, null, 3.88]]
      - title: MATH first
        streams: math-2
        rows: [*o-lora, *cp-rank]
        published: [[0.14, 2.32, 1.87], [0.38, 2.48, 2.04]]
    notes:
      - The average weights the two sets by their test rows, which fits three of the paper's four averages.
      - Even the paper's scores come from a few dozen right answers. At small scale, this table cannot rank methods.

  table-3:
    title: Fixed ranks
    streams: standard
    rows:
      - {<<: *inc-lora, title: "IncLoRA, rank 2", options: {rank: 2, scale: 16}}
      - {<<: *inc-lora, title: "IncLoRA, rank 4", options: {rank: 4, scale: 8}}
      - {<<: *inc-lora, title: "IncLoRA, rank 8", options: {rank: 8, scale: 4}}
      - {<<: *inc-lora, title: "IncLoRA, rank 16", options: {rank: 16, scale: 2}}
      - {<<: *o-lora, title: "O-LoRA, rank 2", options: {rank: 2, scale: 16}}
      - {<<: *o-lora, title: "O-LoRA, rank 4", options: {rank: 4, scale: 8}}
      - {<<: *o-lora, title: "O-LoRA, rank 8", options: {rank: 8, scale: 4}}
      - {<<: *o-lora, title: "O-LoRA, rank 16", options: {rank: 16, scale: 2}}
      - *no-op
      - *cp-rank
    columns: [{title: FP}, *mean-rank]
    plotted: [FP]
    published:
      [[47.9, null], [50.4, null], [63.6, null], [64.1, null], [73.7, null], [75.6, null], [75.4, null], [75.7, null], [72.4, 4], [76.8, 3]]
    notes: ["The scale of IncLoRA and O-LoRA is 32 over the rank, as in O-LoRA's code."]

  table-4:
    title: Rank of the first task
    streams: standard
    chart: lines
    axes: [rank of the first task, FP]
    rows: [*cp-rank]
    columns: [{each: {rank: [2, 4, 8, 16]}}]
    published: [[76.4, 76.5, 76.8, 76.7]]

  table-5:
    title: Similarity threshold
    streams: standard
    chart: lines
    axes: [threshold, FP]
    rows: [*cp-rank, *no-op]
    columns: [*thresholds]
    paper_scale_only: *finer-steps
    published: [[null, 77.4, null, null, null, null], [null, null, null, null, null, 72.4]]
    notes: ["Over all orders and thresholds, the paper has 73.6 to 78.3 with OP, and 69.9 to 73.7 without."]

  table-6:
    title: Model size
    published: main
    rows: [*o-lora, *cp-rank, *mtl]
    columns: [*standard-orders, *standard-mean]
    parts: [{model: T5-base}, {model: T5-large}]
    paper_scale_only: *later-orders

  figure-1:
    title: A fixed rank on two tasks
    streams: two-tasks
    method: inc-lora
    measure: task
    chart: lines
    axes: [rank, score]
    rows:
      - {title: "dbpedia, when learned", of: dbpedia, stage: 1}
      - {title: "dbpedia, after amazon", of: dbpedia}
      - {title: amazon, of: amazon}
    columns: [{each: {rank: [2, 4, 8, 16]}}]
    notes: ["In the paper, rank 8 forgets more than rank 4. The two tasks are our choice, and both have the same rank."]

  figure-2: {<<: *ranks-by-layer, title: "Ranks by layer, on order 1", streams: standard-1}

  figure-3:
    title: Steps between checks for growth
    streams: standard
    chart: lines
    axes: [steps between checks, FP]
    rows: [*cp-rank, *no-op]
    columns: [*intervals]
    paper_scale_only: *finer-steps
    notes: ["In the paper, the score is flat with OP, and drops at 90 without."]

  figure-4:
    title: Adding to a rank against doubling it
    streams: standard
    method: cp-rank
    options: {threshold: 0.001}
    paper_scale_only: *finer-steps
    chart: lines
    axes: ["", FP]
    rows: [{each: {growth: [add, double]}, title: [r + 1, 2r]}]
    parts:
      - {title: Steps between checks, columns: [*intervals]}
      - {title: Threshold, columns: [*thresholds]}

  figure-5: {<<: *ranks-by-layer, title: "Ranks by layer, on order 2", streams: standard-2}
  figure-6: {<<: *ranks-by-layer, title: "Ranks by layer, on order 3", streams: standard-3}
