"""Find the training loop, keep its state, and go back to where it was."""
