"""What the Trainer's own checkpoint lacks for an exact resume. Each rank keeps it in one file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from resil.core import ResilError
from resil.core.system.files import replacing
from resil.integrations._archives import is_intact

FORMAT_VERSION = 1


def save_place(folder: str, rank: int, place: dict[str, Any]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(_file(folder, rank)) as draft, draft.open("wb") as file:
        torch.save({"version": FORMAT_VERSION, **place}, file)


def load_place(folder: str, rank: int) -> dict[str, Any] | None:
    if not (file := _file(folder, rank)).exists():
        return None
    with file.open("rb") as stream:
        if not is_intact(stream):
            raise ResilError(
                f"{file} is damaged; delete that one file to resume from this checkpoint in the "
                "Trainer's own way, which may repeat or skip samples"
            )
    place: dict[str, Any] = torch.load(file, weights_only=True)
    if place["version"] > FORMAT_VERSION:
        raise ResilError(f"{file} was written by a newer resil; upgrade to resume")
    return place


def _file(folder: str, rank: int) -> Path:
    return Path(folder, f"resil_place_{rank}.pt")
