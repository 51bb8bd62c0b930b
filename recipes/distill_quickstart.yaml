# ftune distill recipes/distill_quickstart.yaml
#
# Moves a small model towards its larger sibling, on the rows' replies and on its own samples in
# turn. It takes about two minutes on two CPU cores.
output_dir: runs/distill_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/preferences_train.jsonl
  columns: {completion: chosen}
  system_prompt: Be brief.

validation_dataset:
  path: data/preferences_validation.jsonl

distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  beta: 0                   # The forward KL. 1 is the reverse KL.
  on_policy: 0.5            # Every other step trains on the student's own samples.
  max_completion_length: 24

step_scheduler:
  global_batch_size: 4
  val_every_steps: 8
  log_every_steps: 4

optimizer:
  lr: 5e-4                  # High, because the run is only 16 steps long.
