output_dir: /tmp/fixture/sharded
seed: 42
device: cpu
model:
  name: /tmp/fixture/model
  revision: main
  adapter: null
  precision: fp32
  quantization: auto
  max_seq_length: 4096
  random_weights: false
dataset:
  path: /tmp/fixture/rows.jsonl
  revision: main
  subset: null
  split: train
  format: auto
  columns: {}
  system_prompt: null
  prompt_pattern: null
  chat_template: auto
  template_args: {}
  response_marker: null
  train_on: assistant
  too_long: truncate
  bad_rows: error
  shuffle: true
  limit: null
validation_dataset:
  fraction: 0.25
step_scheduler:
  global_batch_size: 2
  local_batch_size: auto
  gradient_accumulation_steps: null
  num_epochs: 1
  max_steps: 5
  max_minutes: null
  ckpt_every_steps: 3
  val_every_steps: 3
  log_every_steps: 10
optimizer:
  name: adamw
  lr: 0.01
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
lr_scheduler:
  type: linear
  warmup_steps: 0
  warmup_ratio: null
  start_lr: 0.0
  min_lr: 0.0
checkpoint:
  keep_last: 3
guard:
  max_consecutive_skips: 5
memory:
  budget: auto
distributed:
  ranks: 2
  strategy: shard
  devices: auto
  ep_size: 1
dist_env:
  timeout_minutes: 30.0
logging:
  report_to: []
  wandb: {}
