# ftune sft recipes/nemotron3_nano_tools.yaml --dataset.path chats.jsonl
#
# All weights of Nemotron 3 Nano, on chats with tool calls, on one host with eight 80 GB cards. Each
# card takes one example of a step, and holds an eighth of the experts and of everything else.
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  max_seq_length: 4096

dataset:
  path: data/tool_calls.jsonl  # A few rows of `messages` and `tools`. Put yours here.
  format: chat

validation_dataset:
  fraction: 0.05

distributed:
  ranks: 8
  strategy: shard
  ep_size: 8

step_scheduler:
  global_batch_size: 8
  ckpt_every_steps: 500

checkpoint:
  keep_last: 1  # Each takes 380 GB.

optimizer:
  lr: 1.0e-5

lr_scheduler:
  type: cosine
  warmup_ratio: 0.03
