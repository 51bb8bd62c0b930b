# ftune sft recipes/qwen3_30b_a3b_hellaswag.yaml
#
# QLoRA on every projection, the experts' included, planned for a 24 GB card. See docs/models.md for
# how far this family has been run.
model:
  name: Qwen/Qwen3-30B-A3B
  quantization: nf4
  max_seq_length: 512

lora:
  rank: 8

dataset:
  path: Rowan/hellaswag
  chat_template: none       # The task is to continue a text.

validation_dataset:
  path: Rowan/hellaswag
  limit: 256

step_scheduler:
  global_batch_size: 64

optimizer:
  name: adamw_8bit

memory:
  budget: 22GiB
