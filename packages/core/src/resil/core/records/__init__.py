"""What resil writes down about a run: its events, and the check on each stored record."""
