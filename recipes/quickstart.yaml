# ftune sft recipes/quickstart.yaml
#
# Teaches a small model to answer like a ship's log. It takes a minute or two on two CPU cores.
output_dir: runs/quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:                       # Leave this section out to train all weights.
  rank: 16

dataset:
  path: data/quickstart_train.jsonl   # Looked for from the working directory, then from here.

validation_dataset:
  path: data/quickstart_validation.jsonl

step_scheduler:
  global_batch_size: 4      # Examples in one update.
  num_epochs: 1
  val_every_steps: 12
  log_every_steps: 4

optimizer:
  lr: 1e-3                  # High, because the run is only 24 steps long.

lr_scheduler:
  type: linear
  warmup_steps: 2
