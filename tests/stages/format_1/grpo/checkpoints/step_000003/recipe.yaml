output_dir: /tmp/fixture/grpo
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
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets: [v_proj]
  rslora: false
  also_train: []
dataset:
  path: /tmp/fixture/prompts.jsonl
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
  too_long: drop
  bad_rows: error
  shuffle: true
  limit: null
validation_dataset:
  fraction: 0.25
grpo:
  num_generations: 2
  max_prompt_length: 1024
  max_completion_length: 12
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  stop: []
  include_stop: false
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: 0.2
  num_iterations: 2
  scale_rewards: group
  importance_sampling_level: token
  mask_truncated_completions: false
  beta: 0.1
  max_kl: null
  rewards: [{type: length, name: length, weight: 1.0, target: 3}]
step_scheduler:
  global_batch_size: 4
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
  ranks: 1
  strategy: auto
  devices: auto
  ep_size: 1
dist_env:
  timeout_minutes: 30.0
logging:
  report_to: []
  wandb: {}
