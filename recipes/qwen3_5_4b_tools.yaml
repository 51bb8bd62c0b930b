# ftune sft recipes/qwen3_5_4b_tools.yaml --dataset.path my_chats.jsonl
#
# Tool calls, with an adapter on the text half of the model. See docs/models.md for how far this
# family has been run.
model:
  name: Qwen/Qwen3.5-4B
  max_seq_length: 4096

lora:
  rank: 16

dataset:
  path: data/tool_calls.jsonl   # A stand-in for yours.

step_scheduler:
  global_batch_size: 8

lr_scheduler:
  warmup_ratio: 0.03
