"""Checkpoints on disk: writing, listing, reading and exporting them."""
