# ftune grpo recipes/grpo_quickstart.yaml
#
# Teaches a small model to answer in one short sentence and then stop, from rewards alone: the data
# has only questions. It takes a few minutes on two CPU cores.
output_dir: runs/grpo_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/grpo_quickstart_train.jsonl
  system_prompt: Be brief.
  prompt_pattern: "Answer briefly: {prompt}"

validation_dataset:
  path: data/grpo_quickstart_validation.jsonl

grpo:
  num_generations: 8        # Completions of each prompt, which are compared with one another.
  max_prompt_length: 64
  max_completion_length: 16
  temperature: 0.7
  rewards:                  # docs/rewards.md has the other types.
    - {type: regex, name: one_sentence, pattern: '^[A-Z][^.!?\n]* [^.!?\n]+\.$'}
    - {type: length, target: 6}

step_scheduler:
  global_batch_size: 16     # Completions in one update: 2 prompts times 8.
  max_steps: 25
  val_every_steps: 25
  log_every_steps: 5

optimizer:
  lr: 5e-4                  # High, because the run is only 25 steps long.
