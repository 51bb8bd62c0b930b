# ftune sft recipes/tools_quickstart_sft.yaml
#
# The first half of tools_quickstart.yaml: shows a small model what a call looks like, with other
# tools than the one that it will be rewarded for using.
output_dir: runs/tools_quickstart_sft

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16

dataset:
  path: data/tools_quickstart_format.jsonl
  chat_template: tools_quickstart.jinja   # The model's own has no tools.

step_scheduler:
  global_batch_size: 2
  log_every_steps: 8

optimizer:
  lr: 1e-3
