"""What a script takes from outside, other than its arguments: config files and variables."""

from collections.abc import Mapping
from typing import Any

from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.stores import location, write_whole
from resil.resume._config_files import ConfigFiles
from resil.resume._report import refuse, refuse_change
from resil.resume._source.modules import source_digests
from resil.resume._variables import Variables

_CHANGED = "has changed since the run began"


class Inputs:
    def __init__(self) -> None:
        self._files, self._variables = ConfigFiles(), Variables()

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

    def require_the_same_variables(self, plan: resumable.Plan) -> None:
        """A Trainer's checkpoints have no record of them, so they get a file of their own."""
        file = location(plan.folder) / resumable.VARIABLES
        try:
            record = resumable.read_record(file, "environment") or {"environment": {}}
        except DamagedRecordError as error:
            refuse(f"{error}; delete it, and make sure that the script's variables are as before")
        earlier = record["environment"]
        for name in self._variables.changed(earlier):
            refuse_change(f"the environment variable {name} {_CHANGED}", anyway=plan.anyway)
            del earlier[name]
        if variables := earlier | self._variables.digests:
            write_whole(file, resumable.record_text({"environment": variables}))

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
