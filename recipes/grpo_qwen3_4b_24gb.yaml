# ftune grpo recipes/grpo_qwen3_4b_24gb.yaml --resume
#
# Long prompts and long reasoning with a 4B model on one 24 GB card. Rollouts, training, validation,
# saving and resuming all fit the budget at full lengths; `ftune plan` shows how.
model:
  name: Qwen/Qwen3-4B
  quantization: nf4

lora:
  rank: 128
  alpha: 256

dataset:                    # A stand-in for yours.
  path: openai/gsm8k
  subset: main
  columns: {prompt: question}

validation_dataset:
  fraction: 0.01

grpo:
  num_generations: 8
  max_prompt_length: 2500
  max_completion_length: 1500
  rewards:
    - {type: number_match, column: answer}

step_scheduler:
  local_batch_size: 8
  gradient_accumulation_steps: 4      # 32 completions in an update: 4 prompts times 8.
  max_steps: 500
  ckpt_every_steps: 25
  val_every_steps: 50

optimizer:
  name: adamw_8bit
  lr: 5e-6

memory:
  budget: 22GiB             # All that the process takes of the card.
