# ftune sft recipes/nemotron_nano_9b_squad.yaml
#
# Question answering, with an adapter on Mamba, attention and MLP layers. See docs/models.md for how
# far this family has been run.
model:
  name: nvidia/NVIDIA-Nemotron-Nano-9B-v2
  max_seq_length: 1024

lora:
  rank: 16

dataset:
  path: rajpurkar/squad
  system_prompt: /no_think  # The answers come with no reasoning.

validation_dataset:
  path: rajpurkar/squad
  limit: 256

step_scheduler:
  global_batch_size: 32

lr_scheduler:
  warmup_ratio: 0.03
