#!/usr/bin/env bash
# sbatch recipes/four_hosts.sbatch RECIPE [OVERRIDE...]
#
# Runs a recipe on 4 hosts of 8 GPUs, one rank to a GPU. All hosts must see the same output_dir.
# Submitting it again goes on from the newest checkpoint.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# max_minutes saves and stops before Slurm's limit above.
srun "${FTUNE:-build/ftune}" sft "$@" --resume --step_scheduler.max_minutes 235
