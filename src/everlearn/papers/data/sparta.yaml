defaults: {paper: SPARTA, recipe: sparta}

# Definitions that the items below share.
shared:
  - &seq-lora {title: SeqLoRA, method: seq-lora}
  - &inc-lora {title: IncLoRA, method: inc-lora}
  - &lora-replay {title: LoRAReplay, method: lora-replay}
  - &o-lora {title: O-LoRA, method: o-lora, recipe: o-lora, settings: {batch_size: 128}}
  - &decoder-o-lora {title: O-LoRA, method: o-lora, recipe: o-lora, settings: {lr: 1.0e-4}}
  - &migu {<<: *o-lora, title: O-LoRA + MIGU, method: o-lora-migu}
  - &sparta {title: SPARTA, method: sparta}
  - &sparta-replay {title: SPARTA + Replay, method: sparta-replay}
  - &mtl {title: MTL with one LoRA, method: mtl, options: {weights: lora}}
  - &decoder-rows [*seq-lora, *lora-replay, *decoder-o-lora, *sparta, *sparta-replay, *mtl]
  - &models
    - model: T5-large
      rows:
        - {title: L2P, method: l2p, recipe: null}
        - {title: LFPT5, method: lfpt5, recipe: null}
        - {title: ProgPrompt, method: prog-prompt, recipe: null}
        - {title: SAPT-LoRA, method: sapt, recipe: null}
        - *seq-lora
        - *inc-lora
        - *lora-replay
        - *o-lora
        - *migu
        - *sparta
        - *sparta-replay
        - *mtl
    - {model: LLaMA2-7B, rows: *decoder-rows}
    - {model: LLaMA3.1-8B, rows: *decoder-rows}
    - {model: Qwen2.5-7B, rows: [*seq-lora, *lora-replay, *sparta, *sparta-replay]}
  - &main-notes
    - The paper copies its L2P, LFPT5, ProgPrompt and SAPT-LoRA rows from other papers. Here they have our default rates.
    - O-LoRA has its own recipe. On a decoder its rate is 1e-4, which O-LoRA's code uses from the second task on.
    - For SeqLoRA on T5-large, the paper gives 59.9 as the mean of the long orders. Its own three figures average 49.9.
    - Three TRACE test files in the code of SPARTA's authors begin with their whole training set. Ours do not.
  - &stages {each: {stage: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]}}
  - &vectors {each: {path: [0, 1, 2, 3, 4, 5, 6, 7]}, title: ["1", "2", "3", "4", "5", "6", "7", "8"]}
  - &pairs {each: {path: [0, 1, 2]}, title: [dbpedia to amazon, amazon to yahoo, yahoo to agnews]}
  - &low {title: Low-rank branch, method: sparta, path: [branches, low]}
  - &high {title: High-rank branch, method: sparta, path: [branches, high]}

items:
  table-1:
    title: Main results
    published: main
    only_published: true
    parts: *models
    columns:
      - {each: {measure: [fp, ap, forget]}, title: [Standard FP, Standard AP, Standard Forget], streams: standard}
      - {each: {measure: [fp, ap, forget]}, title: [Long FP, Long AP, Long Forget], streams: long}
      - {each: {measure: [fp, ap, forget]}, title: [TRACE FP, TRACE AP, TRACE Forget], streams: trace}
    plotted: [Standard FP, Long FP, TRACE FP]
    notes: *main-notes

  table-2:
    title: General ability after order 1
    model: LLaMA3.1-8B
    streams: standard-1
    rows:
      - &untrained {title: Untrained, method: seq-lora, stage: 0}
      - *seq-lora
      - *lora-replay
      - *decoder-o-lora
      - *sparta
      - *mtl
      - {title: CP-Rank, method: cp-rank, recipe: cp-rank}
    columns: &general-ability
      - {each: {of: [mmlu, bbh, gsm8k, agieval]}, title: [MMLU, BBH, GSM8K, AGIEval], measure: suite}
      - {title: FP}
    published:
      - [65.65, 62.12, 56.33, 17.72, null]
      - [63.58, 11.90, 0.00, 20.60, 79.92]
      - [60.24, 5.99, 1.82, 10.69, 80.13]
      - [62.79, 6.31, 1.56, 13.87, 71.83]
      - [64.47, 10.42, 3.63, 16.94, 81.39]
      - [66.48, 28.87, 22.59, 22.18, 84.12]
      - null
    notes:
      - A model of 135M parameters is near guessing on these suites before any training.
      - CP-Rank is our addition, with its own recipe. Its paper claims that it generalises to unseen tasks, but does not test that.

  table-2-trace:
    title: General ability after TRACE
    model: LLaMA3.1-8B
    streams: trace
    rows: [*untrained, *seq-lora, *lora-replay, *decoder-o-lora, *sparta]
    columns: *general-ability
    notes: [This table is our addition. The paper measures general ability only after the first standard order.]

  table-3:
    title: Cost on order 4
    model: LLaMA2-7B
    streams: long-4
    measure: cost
    rows: [*seq-lora, *lora-replay, *decoder-o-lora, *sparta]
    columns:
      - {title: FLOPs, of: flops, format: "{:.2e}"}
      - {title: Trainable (%), of: trainable_share, format: "{:.2f}"}
      - {title: Stored data (%), measure: stored, format: "{:.0f}"}
      - {title: Prediction (ms), of: ms_per_row, format: "{:.0f}"}
    published:
      - [2.6e+16, 0.30, 0, 89]
      - [4.8e+16, 0.30, 2, 90]
      - [8.8e+16, 0.46, 0, 196]
      - [4.6e+16, 0.38, 0, 141]
    notes: [The paper does not say how it counts FLOPs or times a prediction. Ours are those of the report's cost table.]

  table-4:
    title: Ablation
    model: LLaMA2-7B
    streams: standard-1
    rows: [{grid: sparta-ablation}]
    columns: [{each: {measure: [fp, ap]}, title: [FP, AP]}]
    plotted: [FP]
    published: [[73.0, null], [73.7, null], [75.4, null], [77.6, null], [78.1, null], [78.6, null], [79.2, null], [79.5, null]]
    notes: [The paper names no setting for this table. Its first and last rows equal its results for LLaMA2-7B on order 1.]

  table-8:
    title: Ranks of the two branches
    model: LLaMA3.1-8B
    method: sparta
    rows:
      - {title: "(2, 16)", options: {low_rank: 2, high_rank: 16}}
      - {title: "(2, 8)", options: {low_rank: 2, high_rank: 8}}
      - {title: "(4, 8)", options: {low_rank: 4, high_rank: 8}}
      - {title: "(4, 16)", options: {low_rank: 4, high_rank: 16}}
    columns: [{title: Standard FP, streams: standard}]
    published: [[79.0], [81.1], [80.5], [80.8]]

  table-9:
    title: Scores after each stage of order 1
    model: LLaMA2-7B
    streams: standard-1
    measure: task
    chart: heat
    axes: [scored on, after learning]
    rows: [{each: {stage: [1, 2, 3, 4]}, title: [dbpedia, amazon, yahoo, agnews]}]
    columns: [{each: {of: [dbpedia, amazon, yahoo, agnews]}}]
    parts:
      - {<<: *sparta, published: [null, null, null, [97.76, 57.22, 71.41, 91.61]]}
      - {<<: *decoder-o-lora, published: [null, null, null, [93.77, 55.65, 68.43, 87.0]]}

  table-10:
    title: Final score on each order
    published: main
    only_published: true
    parts: *models
    columns:
      - {each: {streams: [standard-1, standard-2, standard-3]}, title: [Order 1, Order 2, Order 3]}
      - {title: Standard, streams: [standard-1, standard-2, standard-3]}
      - {each: {streams: [long-4, long-5, long-6]}, title: [Order 4, Order 5, Order 6]}
      - {title: Long, streams: [long-4, long-5, long-6]}
      - {title: TRACE, streams: trace}
    plotted: [Standard, Long, TRACE]
    paper_scale_only: {streams: [standard-2, standard-3, long-5, long-6]}
    notes: *main-notes

  table-11:
    title: A vision-language model, trained on text
    model: RoboBrain2.5-4B
    rows: [*seq-lora, *sparta]
    columns: [{each: {streams: [standard-1, standard-2, standard-3]}, title: [Order 1, Order 2, Order 3]}]
    published: [[79.4, 77.5, 79.8], [80.6, 78.0, 80.0]]
    notes: [We take the paper's three figures for each method to be those of the standard orders.]

  figure-1b:
    title: Learning against forgetting
    model: T5-large
    streams: standard
    chart: scatter
    published: main
    rows: [*seq-lora, *inc-lora, *lora-replay, *o-lora, *migu, *sparta, *sparta-replay]
    columns: [{each: {measure: [forget, ap]}, title: [Forget, AP]}]
    notes: [The paper's figures here are those of its Table 1.]

  figure-2a:
    title: Effective rank of each task's update
    model: T5-large
    streams: long-4
    method: per-task
    recipe: null
    measure: analysis
    path: [effective_rank, mean]
    columns: [{title: r90}]
    rows:
      - each: {path: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14]}
        title: [mnli, cb, wic, copa, qqp, boolqa, rte, imdb, yelp, amazon, sst-2, dbpedia, agnews, multirc, yahoo]
    notes:
      - r90 is the number of singular values that hold 90% of an update's energy. The paper's run from about 2 to over 60.
      - Each task fine-tunes all weights of the base model, since an adapter's rank would cap r90. The model is our choice.

  figure-2b:
    title: Cosines between two tasks' singular vectors
    model: T5-large
    streams: two-domains
    method: per-task
    options: {weights: lora}
    chart: heat
    axes: [vector of MeetingBank, vector of ScienceQA]
    measure: analysis
    path: [similarity, cosines, 0, 1]
    format: "{:.2f}"
    rows: [*vectors]
    columns: [*vectors]
    parts: [{title: Rank 8, options: {rank: 8}}, {title: Rank 32, options: {rank: 32}}]
    notes:
      - These are panels B and C. The paper finds high cosines at rank 8, and low ones at rank 32.
      - Each is a mean over the layers, for the eight leading left vectors. The two tasks start from different random adapters. The model is our choice.

  figure-4:
    title: Score and forgetting along order 4
    model: T5-large
    streams: long-4
    chart: lines
    axes: [tasks learned, points]
    rows: [*seq-lora, *lora-replay, *o-lora, *sparta]
    columns: [*stages]
    parts: [{title: FP so far, measure: fp}, {title: Forget so far, measure: forget}]
    notes: [The model and the methods are our choice.]

  figure-5a:
    title: t-SNE of each branch's output
    model: LLaMA2-7B
    streams: standard-1
    chart: tsne
    measure: analysis
    format: "{:.2f}"
    rows: [*low, *high]
    columns: [{<<: *pairs, path: [jensen_shannon]}]
    notes:
      - In the paper, the tasks overlap in the low-rank branch and form clusters in the high-rank one.
      - The table has the Jensen-Shannon divergence between the same outputs, in nats.

  figure-5b:
    title: H-divergence between consecutive tasks
    model: LLaMA2-7B
    streams: standard-1
    chart: lines
    axes: ["", divergence]
    measure: analysis
    format: "{:.2f}"
    rows:
      - *low
      - *high
      - {<<: *high, title: One LoRA, options: {low_rank: 0, restore: 0, router: none, orthogonality: 0}}
    parts:
      - {title: H-divergence, columns: [{<<: *pairs, path: [h_divergence]}]}
      - {title: Jensen-Shannon, columns: [{<<: *pairs, path: [jensen_shannon]}]}
    notes:
      - In the paper, the low-rank branch is the lowest. It gives no formula, so the values are not comparable.
      - The baseline is one ungated LoRA of rank 8, which is E2 of Table 4.
