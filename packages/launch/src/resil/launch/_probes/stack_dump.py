"""Let the launcher ask for the stack of a worker's main thread.

There are two ways to ask. The gentle one is a Python handler, which is safe at any moment but
needs the interpreter to be running. The other is faulthandler's, which works while C code holds
the GIL, but reads frames that running Python could be changing. So it is the second choice.
"""

import faulthandler
import os
import signal
from contextlib import suppress

from resil.core.ipc.link import COUNTERS_FD

STACKS_FD = COUNTERS_FD + 1
GENTLE_SIGNAL = signal.SIGURG  # It is ignored by default, so a script may safely reset it.
FORCED_SIGNAL = signal.SIGRTMAX - 3


def install() -> None:
    with suppress(OSError):  # A PYTHON_EXEC wrapper may have closed the descriptor.
        os.set_inheritable(STACKS_FD, False)
        signal.signal(GENTLE_SIGNAL, _dump)
        signal.siginterrupt(GENTLE_SIGNAL, False)
        install_forced()


def install_forced() -> None:
    faulthandler.unregister(FORCED_SIGNAL)
    faulthandler.register(FORCED_SIGNAL, STACKS_FD, all_threads=False)


def _dump(signum: int, frame: object) -> None:
    faulthandler.dump_traceback(STACKS_FD, all_threads=False)
