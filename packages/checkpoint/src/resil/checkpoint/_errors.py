from resil.core import ResilError, UsageError


class CheckpointError(ResilError):
    """A save or a restore failed. Every rank raises this error at the same call."""


class DamageError(CheckpointError):
    """A checkpoint cannot be read or is not finite, but an older one may still be good."""


class UnsavableError(CheckpointError, UsageError):
    """The state has something in it that cannot be stored, so every save of it would fail."""


class StuckError(CheckpointError):
    """A save has not ended in time. It still holds its memory, so no other can begin."""


class PeerError(CheckpointError):
    """Another rank has gone, or has not made the same call in time."""


class UnfitError(CheckpointError):
    """What was saved does not fit the script's objects."""

    ADVICE = "Undo the change, or use another directory"


class ResumeError(CheckpointError):
    """The run would go on wrongly. The launcher knows this name, and does not restart."""


class OutageError(CheckpointError):
    """The object store cannot be used for now."""


class TakenOverError(CheckpointError):
    """A later job has taken over the folder in the object store."""
