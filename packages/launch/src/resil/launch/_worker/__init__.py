"""The entry point of every process that the launcher starts, and the life of a worker.

This part, `_warm`, `_probes` and `_helpers` may run in another interpreter (`PYTHON_EXEC`), so
they import only the standard library and `resil.core`.
"""
