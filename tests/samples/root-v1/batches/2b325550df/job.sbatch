#!/bin/bash

# Parameters
#SBATCH --array=0-1%1
#SBATCH --job-name=train.2b325550df
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/project/.resil/batches/2b325550df/%a.out
#SBATCH --requeue
#SBATCH --signal=USR2@120

# command
export SUBMITIT_EXECUTOR=slurm
exec /venv/bin/python3 -m resil.slurm._task /project/.resil/batches/2b325550df
