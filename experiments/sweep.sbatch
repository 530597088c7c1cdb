#!/bin/bash
# A sweep as a Slurm job array. Every task runs the same command, and they split the runs:
#
#   sbatch --array=1-8 --gpus=1 experiments/sweep.sbatch headline --seeds 8 --preset small
#
# Submit it from a shared folder, with the virtual environment active.
#SBATCH --job-name=tlm-sweep
#SBATCH --array=1-2
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# With exec, Slurm's SIGTERM reaches the sweep, which saves a checkpoint before it leaves.
exec python -m experiments.sweep "$@"
