"""How the processes of one node talk to each other: messages, and counters in shared memory."""

from resil.core.ipc._channel import Channel as Channel
from resil.core.ipc._channel import Message as Message
from resil.core.ipc._counters import DEBUGGER_SECTION as DEBUGGER_SECTION
from resil.core.ipc._counters import Counters as Counters
from resil.core.ipc._counters import Reading as Reading
from resil.core.ipc._counters import Section as Section
from resil.core.ipc._link import CHANNEL_FD as CHANNEL_FD
from resil.core.ipc._link import COUNTERS_FD as COUNTERS_FD
from resil.core.ipc._link import LINK_VARIABLE as LINK_VARIABLE
from resil.core.ipc._link import Link as Link
from resil.core.ipc._link import Report as Report
from resil.core.ipc._link import launcher_link as launcher_link
from resil.core.ipc._link import link_identity as link_identity
from resil.core.ipc._link import record_event as record_event
