"""What resil asks of Linux: processes, files, memory, GPUs and the environment."""
