#!/bin/bash
# One job on the GPUs of one node. Site options go on the command line:
#   sbatch --partition=PARTITION --account=ACCOUNT slurm/one-node.sbatch JOB.yaml [flags]
# It saves and stops before its time limit, and continues when it is submitted again. `quantrun submit` also requeues.
#SBATCH --job-name=quantrun
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=02:00:00
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@300

# quantrun starts a rank for each GPU itself.
exec quantrun run "$@"
