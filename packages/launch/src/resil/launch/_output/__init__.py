"""What the user reads: the workers' output, the launcher's messages and the run folder."""
