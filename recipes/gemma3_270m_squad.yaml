# ftune sft recipes/gemma3_270m_squad.yaml
# ftune sft recipes/gemma3_270m_squad.yaml --lora.rank 16 --output_dir runs/gemma3_270m_lora
#
# Question answering, with all weights or with an adapter. The model is gated: accept its terms on
# the Hub, and set HF_TOKEN. See docs/models.md for how far this family has been run.
model:
  name: google/gemma-3-270m
  max_seq_length: 1024

dataset:
  path: rajpurkar/squad
  chat_template: none       # A base model has none.

validation_dataset:
  path: rajpurkar/squad
  limit: 256

step_scheduler:
  global_batch_size: 32

lr_scheduler:
  warmup_ratio: 0.03
