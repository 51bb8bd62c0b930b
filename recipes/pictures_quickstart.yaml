# ftune sft recipes/pictures_quickstart.yaml
#
# Teaches a small model a code of signals, in which each of four shapes gives an order. Without
# looking at the picture, it would get a quarter of them right.
output_dir: runs/pictures_quickstart

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_args:           # One view of 64 tokens for each picture, in place of 17.
    do_image_splitting: false
    size: {longest_edge: 512}

lora:                       # On the language model. The vision tower stays frozen.
  rank: 16

dataset:
  path: data/pictures_quickstart_train.jsonl

validation_dataset:
  path: data/pictures_quickstart_validation.jsonl

evaluation:
  metrics: [{type: exact_match}]

step_scheduler:
  global_batch_size: 4
  num_epochs: 3
  val_every_steps: 8
  log_every_steps: 4

optimizer:
  lr: 1e-3

lr_scheduler:
  type: linear
  warmup_steps: 2
