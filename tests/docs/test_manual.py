"""The manual says what the product does, and the product installs."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from harness import BIN

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = [
    "launch",
    "submit",
    "status",
    "logs",
    "cancel",
    "retry",
    "clean",
    "drill",
    "doctor",
    "report",
    "checkpoints",
    "stacks",
    "timer-server",
]
PUBLIC_MODULES = [
    "resil.checkpoint",
    "resil.core",
    "resil.launch",
    "resil.resume",
    "resil.signals",
    "resil.signals.lightning",
    "resil.signals.transformers",
    "resil.slurm",
    "resil.timers",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def public_names(module):
    """Its `__all__`, read from the source, because importing Lightning takes many seconds."""
    source = Path(importlib.util.find_spec(module).origin).read_text()
    return ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1])


@pytest.mark.slow
@pytest.mark.thorough
def test_the_tutorial(work):
    """Its script and each of its commands, just as they are printed."""
    page = ROOT / "docs/tutorial.md"
    work.write("train.py", *blocks(page, "python"))
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    output = ""
    for commands in blocks(page, "bash"):
        output += work.start("bash", "-ec", commands, env=env).expect(0)
    for said in ("started again", "FAILED 1 of 1", "Passed 2 of 2", "COMPLETED", "Goodput"):
        assert said in output
    work.await_no_process()


def test_the_controller_examples(work):
    for name in ("train.py", "evaluate.py"):
        work.write(name, "")
    for example in blocks(ROOT / "docs/guides/controller.md", "python"):
        work.python("-c", f"{example}\nassert status == 0").expect(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_python_parses(page):
    for example in blocks(page, "python"):
        compile(example.replace(", ...)", ")"), page.name, "exec")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
        ]


def test_the_reference_is_current(work):
    """After a change of an option, run this with UPDATE_DOCS=1."""
    env = {"COLUMNS": "102"}
    helps = {
        name: work.start(BIN / "resil", name, "--help", env=env).expect(0) for name in COMMANDS
    }
    listed = work.start(BIN / "resil", "--help").expect(0).partition("Commands:")[2]
    assert re.findall(r"^  (\S+)", listed, re.MULTILINE) == COMMANDS
    page = ROOT / "docs/reference/commands.md"
    head = page.read_text().partition("\n## ")[0]
    text = head + "".join(
        f"\n## resil {name}\n\n```text\n{help_}```\n" for name, help_ in helps.items()
    )
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(text)
    assert page.read_text() == text


def test_the_api_reference_lists_exactly_the_public_names():
    """Each `:::` line becomes an entry, and the site's strict build fails on one that cannot."""
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(
        f"{module}.{name}" for module in PUBLIC_MODULES for name in public_names(module)
    )


def test_shell_completion(work):
    env = {"_RESIL_COMPLETE": "complete_bash", "COMP_CWORD": "2"}
    for typed, completed in (("launch --max-r", "--max-restarts"), ("submit --swe", "--sweep")):
        assert completed in work.start(
            BIN / "resil", env=env | {"COMP_WORDS": f"resil {typed}"}
        ).expect(0)


def test_the_wheel_works_outside_the_checkout_with_no_extra(work):
    """It borrows the dependencies of this environment, less those of the extras."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build = ["wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", work / "dist", ROOT]
    subprocess.run([*pip, *build], check=True, timeout=170)
    venv.create(work / "env", symlinks=True)
    (wheel,) = work.path.glob("dist/*.whl")
    install = ["--python", work / "env/bin/python", "install", "--no-index", "--no-deps", wheel]
    subprocess.run([*pip, *install], check=True, timeout=170)
    (site,) = work.path.glob("env/lib/*/site-packages")
    extras = ["lightning", "pytorch_lightning", "transformers", "accelerate", "urllib3", "psutil"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    (site / "borrowed.pth").write_text(f"{Path(pytest.__file__).parents[1]}\n{hide}\n")

    resil = work / "env/bin/resil"
    assert work.start(resil, "--version").expect(0).startswith("resil 0.")
    examples = ROOT / "docs/examples"
    job = ["submit", "--cluster=local", "--wait", examples / "gpt.py", "--steps=3"]
    work.start(resil, *job).expect(0)
    assert "finished at step 3" in work.start(resil, "report").expect(0)
    etcd = ["--nnodes=2", "--master=etcd://127.0.0.1:1", "--job-id=j", "kit.py"]
    assert "resil[etcd]" in work.start(resil, "launch", *etcd).expect(2)
    where = work.start(work / "env/bin/python", "-c", "import resil.drill as d; print(d.__file__)")
    assert where.expect(0).startswith(str(site))
    work.await_no_process()
