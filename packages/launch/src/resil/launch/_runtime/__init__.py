"""Code that runs inside the processes that the launcher starts: keeper, workers, store host.

It may run in another interpreter (`PYTHON_EXEC`), so it imports only the standard library and
`resil.core`.
"""
