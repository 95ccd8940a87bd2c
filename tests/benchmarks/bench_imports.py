"""What --auto-resume adds to the imports of a large project."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import BIN

MODULES, ROUNDS = 2000, 5
CLASS = '''
class Part{n}(Base):
    """It has a loop that may train, a loop that cannot, and code with no loop."""

    def __init__(self, width: int = {n}, names: tuple[str, ...] = ()) -> None:
        self.width, self.names = width, [name.lower() for name in names]
        self.options = {{"depth": width * 2, "rate": 0.1, "label": f"part-{{width}}"}}

    def describe(self, is_long: bool = False) -> str:
        if is_long and self.options["depth"] > 4:
            return json.dumps(self.options, sort_keys=True)
        return os.path.join("parts", self.options["label"])

    def counts(self, text: str) -> dict[str, int]:
        found = {{}}
        for word in text.split():
            found[word] = found.get(word, 0) + 1
        return found

    def run(self, batches, sink):
        for index, batch in enumerate(batches):
            try:
                sink.write(self.convert(batch, scale=self.options["rate"]))
            except KeyError as error:
                log.warning("batch %d has no %s", index, error)
'''
HEAD = "import json, logging, os\nlog = logging.getLogger(__name__)\nclass Base: ...\n"
# The launcher knows the usual clocks, and keeps no warm copy of a process that reads one at import.
CLOCK = "import time\ndef read(): return time.clock_gettime(time.CLOCK_MONOTONIC)\nBEGAN = read()"
SCRIPT = "import clock\nimport project\nprint('seconds', clock.read() - clock.BEGAN)"


def imports_s(folder, *command):
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    output = subprocess.check_output(
        [*command, "train.py"], cwd=folder, env=env, text=True, stderr=subprocess.STDOUT
    )
    return float(output.partition("seconds")[2].split()[0])


def rows():
    yield f"{MODULES} modules of 130 lines", "`--auto-resume`", "`python`", "Ratio"
    with tempfile.TemporaryDirectory(prefix="imports-") as name:
        folder = Path(name)
        (folder / "project").mkdir()
        (folder / "train.py").write_text(SCRIPT)
        (folder / "clock.py").write_text(CLOCK)
        imports = (f"from . import module_{number}\n" for number in range(MODULES))
        (folder / "project/__init__.py").write_text("".join(imports))
        for number in range(MODULES):
            classes = (CLASS.format(n=5 * number + index) for index in range(5))
            (folder / f"project/module_{number}.py").write_text(HEAD + "".join(classes))

        def pair():
            plain = imports_s(folder, sys.executable)
            return imports_s(folder, BIN / "resil", "launch", "--auto-resume", "--fresh"), plain

        first = pair()
        later = map(statistics.median, zip(*(pair() for _ in range(ROUNDS)), strict=True))
        for label, (ours, plain) in {"The first start": first, "A later start": later}.items():
            yield label, f"{ours:.2f} s", f"{plain:.2f} s", f"{ours / plain:.2f}"
