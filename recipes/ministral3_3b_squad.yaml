# ftune sft recipes/ministral3_3b_squad.yaml
#
# Question answering, with an adapter on the text half of a model that is stored in FP8. See
# docs/models.md for how far this family has been run.
model:
  name: mistralai/Ministral-3-3B-Instruct-2512
  max_seq_length: 2048

lora:
  rank: 16

dataset:
  path: rajpurkar/squad
  system_prompt: Answer with words from the context.  # In place of the template's long one.

validation_dataset:
  path: rajpurkar/squad
  limit: 256

step_scheduler:
  global_batch_size: 32

lr_scheduler:
  warmup_ratio: 0.03
