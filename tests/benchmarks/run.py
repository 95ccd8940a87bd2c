"""Run the named benchmark suites, or all of them, and print a Markdown table for each."""

import importlib
import os
import sys
from pathlib import Path

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"no suite named {unknown.pop()}; choose from {', '.join(SUITES)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for suite in sys.argv[1:] or SUITES:
        module = importlib.import_module(f"bench_{suite}")
        print(f"\n## {module.__doc__}\n")
        for index, row in enumerate(module.rows()):
            print(f"| {' | '.join(row)} |", flush=True)
            if index == 0:
                print("|---" * len(row) + "|")
