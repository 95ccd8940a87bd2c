"""Public names that are imported on first use, so that importing a package costs nothing."""

import importlib
from collections.abc import Callable, Mapping


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """Make a module's `__getattr__`. `homes` gives each module's names, with spaces between."""

    def find(name: str) -> object:
        for module, names in homes.items():
            if name in names.split():
                return getattr(importlib.import_module(f".{module}", package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
