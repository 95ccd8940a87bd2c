"""Read the script's own code, and mark its loops."""
