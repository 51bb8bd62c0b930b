# ftune grpo recipes/grpo_quickstart.yaml
#
# Teaches a small model to answer in one short sentence and then stop, from rewards alone: it is
# never shown a reply. It takes a few minutes on a CPU.
output_dir: runs/grpo_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/grpo_quickstart_train.jsonl
  system_prompt: Be brief.

validation_dataset:
  path: data/grpo_quickstart_validation.jsonl

grpo:
  num_generations: 8        # Completions of each prompt, which are compared with one another.
  max_prompt_length: 64
  max_completion_length: 16
  temperature: 0.7
  rewards:                  # docs/rewards.md has the other types.
    - {type: regex, name: one_sentence, pattern: '^[A-Z][^.!?\n]* [^.!?\n]+\.$'}
    - {type: length, target: 9}
    # Without this one, it learns to be short by leaving the answer out: "A whale lives."
    - {type: python, file: grpo_quickstart_rewards.py, function: correct}

step_scheduler:
  global_batch_size: 16     # Completions in one update: 2 prompts times 8.
  max_steps: 30
  val_every_steps: 15
  log_every_steps: 5

optimizer:
  lr: 3e-4                  # High, because the run is only 30 steps long.
