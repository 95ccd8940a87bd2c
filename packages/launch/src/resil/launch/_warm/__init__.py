"""Warm starts: run a script's imports once, and fork later workers from the result."""
