"""Inject faults into a script, and judge how it resumes. `resil drill` is the interface."""

__all__: list[str] = []
