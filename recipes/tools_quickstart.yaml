# ftune sft recipes/tools_quickstart_sft.yaml
# ftune grpo recipes/tools_quickstart.yaml --model.name runs/tools_quickstart_sft/final --lora=false
#
# Teaches a small model word problems with three-digit numbers, which it can solve only by giving
# the right two to a tool. Only the answer is rewarded. It runs on a CPU.
output_dir: runs/tools_quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/tools_quickstart_train.jsonl
  chat_template: tools_quickstart.jinja

validation_dataset:
  path: data/tools_quickstart_validation.jsonl

grpo:
  num_generations: 4
  max_prompt_length: 80
  max_completion_length: 80   # Both replies, and the tool's result between them.
  max_turns: 2
  temperature: 0.7
  tools:
    - {file: tools_quickstart.py, function: multiply}
  rewards:
    - {type: number_match, column: answer}

step_scheduler:
  global_batch_size: 16
  max_steps: 12
  log_every_steps: 1

optimizer:
  lr: 2e-4
