# ftune grpo recipes/grpo_gsm8k.yaml
#
# School maths problems, rewarded for the right number. For one GPU.
output_dir: runs/grpo_gsm8k

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

lora:
  rank: 32

dataset:
  path: openai/gsm8k
  subset: main
  columns: {prompt: question}
  system_prompt: 'Work through the problem step by step. End with the line "#### NUMBER".'

validation_dataset:
  path: openai/gsm8k
  split: test
  limit: 128

grpo:
  num_generations: 8
  max_prompt_length: 320
  max_completion_length: 512
  rewards:
    - {type: number_match, name: correct, column: answer}
    - {type: regex, name: format, pattern: '#### -?[0-9][0-9,.]*\s*$', weight: 0.2}

step_scheduler:
  global_batch_size: 64     # Completions in one update: 8 prompts times 8.
  max_steps: 300
  ckpt_every_steps: 50
  val_every_steps: 50

optimizer:
  lr: 1e-5

lr_scheduler:
  type: constant
  warmup_steps: 10
