# ftune kto recipes/kto_quickstart.yaml
#
# Teaches a small model that a plain answer is good and a padded one bad. It takes about two minutes
# on two CPU cores.
output_dir: runs/kto_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/preferences_train.jsonl   # Each pair gives a good reply and a bad one.
  system_prompt: Be brief.

validation_dataset:
  path: data/preferences_validation.jsonl

kto:
  beta: 0.1

step_scheduler:
  global_batch_size: 8      # Replies in one update, over which the baseline is taken.
  val_every_steps: 8
  log_every_steps: 4

optimizer:
  lr: 5e-5                  # High, because the run is only 16 steps long.
