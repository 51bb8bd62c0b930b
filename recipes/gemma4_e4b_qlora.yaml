# ftune sft recipes/gemma4_e4b_qlora.yaml --dataset.path my_chats.jsonl
#
# QLoRA on the text half of the model. It fits a T4, with 5.6 GB of host memory for the per-layer
# embeddings. See docs/models.md for how far this family has been run.
model:
  name: google/gemma-4-E4B-it
  quantization: nf4
  max_seq_length: 2048

lora:
  rank: 16

dataset:
  path: data/tool_calls.jsonl   # A stand-in for yours.

step_scheduler:
  global_batch_size: 8

lr_scheduler:
  warmup_ratio: 0.03
