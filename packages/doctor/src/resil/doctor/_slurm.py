"""Check how much warning this cluster's Slurm gives before it preempts a job."""

import re
from collections.abc import Iterator

from resil.doctor._finding import Finding
from resil.slurm import SlurmError
from resil.slurm.internal import Site, is_installed

_SHORT_NOTICE_S = 30


def preemption() -> Iterator[Finding]:
    if not is_installed():
        yield Finding("Slurm", "it is not installed, so `resil submit` needs --cluster local")
        return
    try:
        yield from _notices(Site())
    except SlurmError as error:
        yield Finding("Slurm", str(error), "warning", "`resil submit` needs it to answer here.")


def _notices(site: Site) -> Iterator[Finding]:
    settings = site.settings
    kind = settings.get("PreemptType", "")
    kill_wait_s = int(settings["KillWait"].split()[0])
    yield Finding("Slurm", f"{settings.get('SLURM_VERSION')}, with {kind or 'no preemption'}")
    if not kind.endswith(("prio", "qos")):
        return
    for name, (mode, grace_s) in site.preemptions.items():
        notice_s = grace_s + kill_wait_s
        if not re.search("REQUEUE|CANCEL", mode):
            continue
        owner = f"the QOS {name}" if site.preempts_by_qos else name
        text = f"{owner} preempts by {mode}, with a notice of {notice_s} s"
        if notice_s < _SHORT_NOTICE_S:
            advice = "A save must take less than that. If it cannot, ask for a longer GraceTime."
            yield Finding("Slurm", text, "warning", advice)
        else:
            yield Finding("Slurm", text)
