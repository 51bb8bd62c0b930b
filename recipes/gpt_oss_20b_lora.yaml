# ftune sft recipes/gpt_oss_20b_lora.yaml --dataset.path my_chats.jsonl
#
# The experts stay in MXFP4, and it fits a T4. See docs/models.md for how far this family has been
# run.
model:
  name: openai/gpt-oss-20b
  max_seq_length: 2048

lora:
  rank: 8
  targets: [q_proj, k_proj, v_proj, o_proj]   # Leave this out to adapt the experts too.

dataset:
  path: data/tool_calls.jsonl   # A stand-in for yours.

step_scheduler:
  global_batch_size: 8

lr_scheduler:
  warmup_ratio: 0.03
