"""Turn a run's events into a timeline and its goodput. `resil report` is the interface."""

__all__: list[str] = []
