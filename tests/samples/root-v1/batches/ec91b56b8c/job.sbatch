#!/bin/bash

# Parameters
#SBATCH --job-name=train.ec91b56b8c
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/project/.resil/batches/ec91b56b8c/0.out
#SBATCH --requeue
#SBATCH --signal=USR2@120

# command
export SUBMITIT_EXECUTOR=slurm
exec /venv/bin/python3 -m resil.slurm._task /project/.resil/batches/ec91b56b8c
