"""Say when accelerate's config file has settings that only `accelerate launch` would apply."""

import importlib
import logging
import os
from pathlib import Path

_log = logging.getLogger("resil.launch")


def mention_what_is_not_applied() -> None:
    """They are not applied for the script, as that would change a run which torchrun began."""
    env = os.environ
    if env.get("RANK") != "0" or "ACCELERATE_MIXED_PRECISION" in env:
        return
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    file = Path(home, "accelerate", "default_config.yaml").expanduser()
    if not os.path.isfile(file):
        return
    yaml = importlib.import_module("yaml")  # accelerate depends on it.
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):
        return  # A bad file is accelerate's to report.
    if not isinstance(config, dict):
        return
    advice = []
    if (precision := config.get("mixed_precision")) and precision != "no":
        advice.append(f"for its mixed precision, set ACCELERATE_MIXED_PRECISION={precision}")
    for name in ("deepspeed_config", "fsdp_config", "dynamo_config"):
        if config.get(name):
            advice.append(f"give its {name} to Accelerator() as a plugin")
    if advice:
        _log.warning("only `accelerate launch` applies %s; %s", file, "; ".join(advice))
