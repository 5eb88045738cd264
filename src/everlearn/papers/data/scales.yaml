# For each scale and each of the papers' models: the model that is run, and what changes on each benchmark.
paper:
  T5-large: {model: google-t5/t5-large}
  T5-base: {model: google-t5/t5-base}
  LLaMA2-7B: {model: meta-llama/Llama-2-7b-hf}
  LLaMA3.1-8B: {model: meta-llama/Llama-3.1-8B}
  Qwen2.5-7B: {model: Qwen/Qwen2.5-7B}
  RoboBrain2.5-4B: {model: BAAI/RoboBrain2.5-4B}
# Small batches and shorter periods give a small task enough steps for CP-Rank to grow and for SPARTA to restore.
small:
  T5-large: &t5
    model: google-t5/t5-small
    recipes:
      # With a batch of 8, a constant rate leaves more noise in a score than the differences that the papers study.
      # So the rate falls to 0, and starts twice as high to keep its mean.
      cp-rank: &falling {schedule: linear, lr_scale: 2}
      o-lora: *falling
      sparta: {schedule: linear, lr_scale: 20}  # at the recipe's own mean rate, t5-small hardly learns a short task
    standard: &standard
      settings: {train_size: 1000, test_size: 300, batch_size: 8, max_length: 128}
      options: {restore_every: 50}
    two-tasks: *standard
    long:
      settings: {train_size: 240, test_size: 100, batch_size: 8, max_length: 128}
      options: {restore_every: 10, interval: 10}
    math: {settings: {train_size: 240, test_size: 50, batch_size: 8}, options: {interval: 10}}
    trace:
      settings: &trace {train_size: 256, test_size: 100, batch_size: 4, epochs: 1, max_length: 256}
      options: {restore_every: 50}
    two-domains: {settings: {<<: *trace, train_size: 96, test_size: 40}}
  T5-base: {<<: *t5, model: google-t5/t5-base}
  LLaMA2-7B: &decoder
    model: HuggingFaceTB/SmolLM2-135M
    standard: {settings: {train_size: 416, test_size: 200, batch_size: 2, max_length: 128}}
    long: {settings: {train_size: 96, test_size: 50, batch_size: 2, max_length: 128}, options: {restore_every: 10}}
    trace: {settings: {<<: *trace, batch_size: 2}, options: {restore_every: 50}}
  LLaMA3.1-8B: *decoder
  Qwen2.5-7B: *decoder
  RoboBrain2.5-4B: *decoder
