"""What resil's other packages may use of this one. Importing it imports torch."""

from resil.checkpoint._disk.on_disk import DiskDirectory
from resil.checkpoint._engine import Engine
from resil.checkpoint._errors import (
    CheckpointError,
    DamageError,
    OutageError,
    PeerError,
    ResumeError,
    StuckError,
    TakenOverError,
    UnfitError,
    UnsavableError,
)
from resil.checkpoint._peers import Peers
from resil.checkpoint._restoring import Found, Source
from resil.checkpoint._state import generators
from resil.checkpoint._state.checksums import checksum, checksum_later
from resil.checkpoint._state.data.iterators import has_workers_waiting, override, start_workers
from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.reachable import Generators
from resil.checkpoint._state.data.sampler_state import digest_of
from resil.checkpoint._state.data.wrappers import (
    base_of,
    forget_restored_starts,
    has_own_state,
    is_loader,
)
from resil.checkpoint._state.entries import Entry
from resil.checkpoint._state.flaws import Flaws, act_on_new_flaws
from resil.checkpoint._state.generators import global_states, is_generator, set_global_states
from resil.checkpoint._state.optimizers import add_restored_group, has_torchs_layout, load_exactly
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack
from resil.checkpoint._state.settings import ModuleSettings
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import bytes_of, fill, local_part

__all__ = [
    "CheckpointError",
    "DamageError",
    "DiskDirectory",
    "Engine",
    "Entry",
    "Flaws",
    "Found",
    "Generators",
    "ModuleSettings",
    "OutageError",
    "PeerError",
    "Peers",
    "Position",
    "ResumeError",
    "Source",
    "State",
    "StuckError",
    "TakenOverError",
    "UnfitError",
    "UnsavableError",
    "act_on_new_flaws",
    "add_restored_group",
    "as_bytes",
    "as_tensor",
    "base_of",
    "bytes_of",
    "checksum",
    "checksum_later",
    "digest_of",
    "fill",
    "forget_restored_starts",
    "generators",
    "global_states",
    "has_own_state",
    "has_torchs_layout",
    "has_workers_waiting",
    "is_generator",
    "is_loader",
    "load_exactly",
    "local_part",
    "override",
    "pack",
    "set_global_states",
    "start_workers",
    "unpack",
]
