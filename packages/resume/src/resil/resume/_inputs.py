"""What a script takes from outside, other than its arguments: config files and variables."""

from collections.abc import Mapping
from typing import Any

from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.stores import write_whole
from resil.resume._config_files import ConfigFiles
from resil.resume._report import refuse, refuse_change
from resil.resume._source.modules import source_digests
from resil.resume._variables import Variables

_CHANGED = "has changed since the run began"


class Inputs:
    def __init__(self, plan: resumable.ResumePlan) -> None:
        self._files, self._variables = ConfigFiles(plan.folder), Variables()

    def record(self) -> dict[str, Any]:
        """Return digests of all that the script has read so far."""
        files, variables = self._files.digests, self._variables.digests
        return {"config_files": dict(files), "environment": dict(variables)}

    def changes_since(self, record: Mapping[str, Any]) -> list[str]:
        """Describe what differs from an earlier start's `record`."""
        files = self._files.digests
        names = [
            f for f, digest in record["config_files"].items() if files.get(f, digest) != digest
        ]
        variables = self._variables.changed(record.get("environment", {}))
        names += [f"the environment variable {name}" for name in variables]
        return [f"{name} {_CHANGED}" for name in names]

    def require_the_same(self, plan: resumable.ResumePlan) -> None:
        """A Trainer's checkpoints have no record of them, so they get a file of their own."""
        file = plan.home / resumable.VARIABLES
        try:
            stored = resumable.read_record(file, "environment") or {}
        except DamagedRecordError as error:
            refuse(f"{error}; delete it, and make sure that the script's settings are as before")
        now = self.record()
        earlier = {kind: stored.get(kind, {}) for kind in now}
        for change in self.changes_since(earlier):
            refuse_change(change, anyway=plan.anyway)
        for name in self._variables.changed(earlier["environment"]):
            del earlier["environment"][name]  # It may be unset now.
        merged = {kind: earlier[kind] | now[kind] for kind in now}
        if any(merged.values()):
            write_whole(file, resumable.record_text(merged))

    def record_of_code(self) -> dict[str, Any]:
        return {"sources": source_digests()}

    def may_have_been_edited(self, record: Mapping[str, Any]) -> bool:
        """Whether the code or what it reads differs, given both kinds of record in one."""
        if "sources" not in record or self.changes_since(record):
            return True
        now = source_digests()
        return any(
            now.get(module, digest) != digest for module, digest in record["sources"].items()
        )
