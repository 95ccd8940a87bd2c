#!/bin/bash

# Parameters
#SBATCH --job-name=train_main.8bcc839aed
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/project/.resil/batches/8bcc839aed/0.out
#SBATCH --requeue
#SBATCH --signal=USR2@75
#SBATCH --time=5

# command
export SUBMITIT_EXECUTOR=slurm
exec /venv/bin/python -m resil.slurm._task /project/.resil/batches/8bcc839aed
