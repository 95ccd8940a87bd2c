from resil.core import ResilError


class CheckpointError(ResilError):
    """A save or a restore failed. Every rank raises it, at the same call."""


class DamageError(CheckpointError):
    """This checkpoint cannot be read, but an older one may."""
