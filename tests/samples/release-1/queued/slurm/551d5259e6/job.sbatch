#!/bin/bash

# Parameters
#SBATCH --job-name=train_main.551d5259e6
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/project/.resil/batches/551d5259e6/0.out
#SBATCH --requeue
#SBATCH --signal=USR2@75
#SBATCH --time=5

# command
export SUBMITIT_EXECUTOR=slurm
exec /venv/bin/python -m resil.slurm._job /project/.resil/batches/551d5259e6
