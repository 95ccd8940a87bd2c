"""The file that the launcher hands to Python. `RESIL_BOOT` says what the process is to be."""


def _boot() -> None:
    import sys

    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # That is this file's folder.

    import importlib
    import json
    import os

    order = json.loads(os.environ.pop("RESIL_BOOT"))
    # Under PYTHON_EXEC the interpreter may not have resil, so it sees ours for this one import.
    lent = [root for root in order["roots"] if root not in sys.path]
    sys.path.extend(lent)
    module = "_worker.main" if order["role"] == "worker" else f"_helpers.{order['role']}"
    try:
        role = importlib.import_module(f"resil.launch.{module}")
    except ImportError as error:
        sys.exit(
            f"resil: {sys.executable} needs the launcher's version of resil, or none ({error})"
        )
    for root in lent:
        sys.path.remove(root)
    role.main(**order["arguments"])


if __name__ == "__main__":
    _boot()
