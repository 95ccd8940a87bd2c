"""Give experiments new jobs that ask for what their last ones did."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import msgspec

from resil.core.settings import Settings
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state.experiment import Fingerprints
from resil.slurm._state.ledger import Choices
from resil.slurm._submit.settings import SubmitDefaults, over_earlier
from resil.slurm._submit.shepherd import Sheep, Shepherd


def request_retries(
    shepherd: Shepherd, flock: Sequence[Sheep], config: SlurmConfig, rules: SubmitRules
) -> None:
    """`config` holds only what is to change. Those that were submitted alike share an array."""
    alike, by_sig = defaultdict(list), {sheep.sig: sheep for sheep in flock}

    def depth(sheep: Sheep, below: Collection[str] = ()) -> int:
        after = by_sig.keys() & {*_choices(sheep).config.get("after", ())} - {*below}
        return max((1 + depth(by_sig[sig], [*below, sig]) for sig in after), default=0)

    for sheep in sorted(flock, key=depth):  # What another waits for must get its job first.
        experiment = sheep.experiment
        alike[msgspec.json.encode(_choices(sheep)), experiment.target, experiment.cwd].append(sheep)
    for (_, _, cwd), members in alike.items():
        earlier = _choices(members[0])
        settings = Settings(earlier.settings and shepherd.submitter.settings.is_wanted, cwd)
        profile = shepherd.submitter.profile or (earlier.profile if settings.is_wanted else None)
        defaults = SubmitDefaults(settings, profile)
        experiments = [sheep.experiment for sheep in members]
        shepherd.submitter.request_array(
            experiments, over_earlier(earlier, config), rules, defaults
        )


def with_files_as_they_are(shepherd: Shepherd, flock: Sequence[Sheep]) -> list[Sheep]:
    fingerprints = Fingerprints()

    def anew(sheep: Sheep) -> Sheep:
        old = sheep.experiment
        files = fingerprints.of_all(old.files, old.cwd)
        configs = fingerprints.of_all(old.configs, old.cwd)
        return Sheep(shepherd, msgspec.structs.replace(old, files=files, configs=configs))

    return list(map(anew, flock))


def _choices(sheep: Sheep) -> Choices:
    """An experiment that `resil clean` has removed is no longer waited for."""
    choices = (sheep.submission and sheep.submission.choices) or Choices()
    after = [s for s in choices.config.get("after", ()) if s in sheep.tracker.ledger.entries]
    return msgspec.structs.replace(choices, config=choices.config | {"after": after})
