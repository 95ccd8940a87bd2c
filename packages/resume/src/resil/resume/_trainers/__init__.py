"""What `--auto-resume` adds under the Trainers of Lightning and transformers."""
