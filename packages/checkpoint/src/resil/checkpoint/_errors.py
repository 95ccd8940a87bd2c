from resil.core import ResilError


class CheckpointError(ResilError):
    """A save or a restore failed. Every rank raises this error at the same call."""


class DamageError(CheckpointError):
    """A checkpoint cannot be read or is not finite, but an older one may still be good."""


class PeerError(CheckpointError):
    """Another rank has gone, or has not made the same call in time."""


class UnfitError(CheckpointError):
    """What was saved does not fit the script's objects."""

    ADVICE = "Undo the change, or use another directory"


class OutageError(CheckpointError):
    """The object store cannot be used for now."""


class TakenOverError(CheckpointError):
    """A later job has taken over the folder in the object store."""
