# ftune dpo recipes/dpo_quickstart.yaml
#
# Teaches a small model to prefer a plain answer to a padded one. It takes about a minute on two CPU
# cores.
output_dir: runs/dpo_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/preferences_train.jsonl
  system_prompt: Be brief.

validation_dataset:
  path: data/preferences_validation.jsonl

dpo:
  loss_type: sigmoid        # docs/dpo.md has the others, such as orpo and simpo.
  beta: 0.1

step_scheduler:
  global_batch_size: 4      # Pairs in one update.
  val_every_steps: 8
  log_every_steps: 4

optimizer:
  lr: 5e-5                  # High, because the run is only 16 steps long.
