"""A project of several files, which is run with -m and set up by Hydra."""
