"""What is known of experiments and their jobs, from the root folder and from Slurm."""
