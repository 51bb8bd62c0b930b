# ftune sft recipes/granite_2b_t4.yaml --dataset.path my_data.jsonl --resume
#
# QLoRA on a 16 GB card that has no bf16, such as a T4, for a run that nobody watches. With
# --resume, the same line starts the run and picks it up again after the machine went away.
model:
  name: ibm-granite/granite-3.2-2b-instruct
  precision: fp16           # The loss scale finds its own level, and overflows are skipped.
  quantization: nf4
  max_seq_length: 4096

lora:
  rank: 16

dataset:
  path: data/quickstart_train.jsonl   # A stand-in for yours.

step_scheduler:
  local_batch_size: 4
  gradient_accumulation_steps: 8      # 32 examples in an update.
  num_epochs: 1
  ckpt_every_steps: 50

optimizer:
  name: adamw_8bit
  lr: 1e-5

lr_scheduler:
  type: linear
  warmup_ratio: 0.1

memory:
  budget: 14GiB             # All that the process takes of the card.
