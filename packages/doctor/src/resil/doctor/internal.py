"""What the command line may use of this package."""

from collections.abc import Iterator

from resil.core.storage.stores import Location, Url
from resil.doctor import _machine, _slurm, _training
from resil.doctor._finding import Finding


def examine(place: Location, *, with_training: bool) -> Iterator[Finding]:
    """Check this machine, and `place` as a home for checkpoints."""
    yield from _machine.versions()
    yield from _machine.memory()
    if isinstance(place, Url):
        yield from _machine.store(place)
    else:
        yield from _machine.folder(place.expanduser())
    yield from _machine.addresses()
    yield from _slurm.preemption()
    if with_training:
        yield from _training.drill()
