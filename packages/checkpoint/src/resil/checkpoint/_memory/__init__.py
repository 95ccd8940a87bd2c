"""Snapshots in memory: when to take one, where it is kept, and which to restore."""
