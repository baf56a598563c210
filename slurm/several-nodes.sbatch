#!/bin/bash
# One job on the GPUs of several nodes. Site options go on the command line:
#   sbatch --partition=PARTITION --account=ACCOUNT --nodes=4 slurm/several-nodes.sbatch JOB.yaml [flags]
# It saves and stops before its time limit, and continues when it is submitted again. `quantrun submit` also requeues.
#SBATCH --job-name=quantrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=02:00:00
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300

# Each node's task starts a rank for each of its GPUs. Some versions of srun do not inherit --cpus-per-task.
exec srun --kill-on-bad-exit=1 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" quantrun run "$@"
