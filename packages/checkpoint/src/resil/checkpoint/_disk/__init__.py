"""Checkpoints on disk or in an object store: writing, listing, reading and exporting them."""
