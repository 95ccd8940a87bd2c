"""What a running job does at its start and its end, and whether it is requeued."""
