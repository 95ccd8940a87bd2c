"""Be a container's first process, which ignores signals by default and inherits all orphans."""

import os
import signal

_SENT_BY_THE_KERNEL = 0x80
_PASSED_ON = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def stay_behind_as_init() -> None:
    """Return in a child. This process passes it signals, reaps, and exits with its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        return
    while True:
        info = signal.sigwaitinfo(_PASSED_ON)
        is_from_terminal = info.si_code == _SENT_BY_THE_KERNEL  # The child has got that one too.
        if info.si_signo != signal.SIGCHLD and not (
            is_from_terminal and info.si_signo == signal.SIGINT
        ):
            os.kill(child, info.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
