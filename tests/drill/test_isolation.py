"""A drill changes none of the user's files."""

import pytest

from harness import BIN
from resil.drill import _confinement

pytestmark = pytest.mark.skipif(not _confinement.can_confine(), reason="there is no Landlock")

TRAIN = """
    import shutil, torch
    from safetensors.torch import save_file
    assert Path("../data.txt").read_text() == "real"
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(9):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "out/model.pt")
    torch.save(model.state_dict(), "out/large.pt")
    save_file(model.state_dict(), "out/model.safetensors")
    Path("out/large.txt").write_text("the drill's")
    os.rename("out/notes.txt", "out/old-notes.txt")
    shutil.rmtree("out/logs")
"""
ABSOLUTE = """
    from safetensors.numpy import save_file
    out = Path(sys.argv[1])
    for change in (
        lambda: save_file({}, out / "model.safetensors"),
        lambda: os.truncate(out / "model.pt", 0),
        lambda: os.rename(out / "notes.txt", "notes.txt"),
        lambda: os.unlink(out / "logs/1"),
        lambda: os.mkdir(out / "new"),
        lambda: os.system("echo more >> ../data.txt"),
    ):
        try:
            change()
        except Exception:
            pass
    (out / "model.pt").write_text("the drill's")
"""


@pytest.fixture
def project(work):
    work.write("data.txt", "real")
    for name in ("model.pt", "model.safetensors", "notes.txt", "logs/1", "large.pt", "large.txt"):
        with work.write(f"project/out/{name}", "real").open("a") as file:
            file.truncate(1 << 30 if "large" in name else 4)

    def listing():
        paths = [work / "data.txt", *(work / "project/out").rglob("*")]
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}

    before = listing()
    yield work / "project"
    assert listing() == before


def drill(work, project, script, *words):
    work.script(script).rename(project / "train.py")
    (work / "kit.py").rename(project / "kit.py")
    return work.start("env", "-C", project, BIN / "resil", "drill", "--faults=kill", *words)


@pytest.mark.thorough
def test_a_script_saves_in_a_copy_of_the_project(work, project):
    output = drill(work, project, TRAIN, "--auto-resume", "--yes", "train.py").expect(0)
    assert "Passed 1 of 1" in output


def test_a_write_to_any_other_place_is_refused(work, project):
    output = drill(work, project, ABSOLUTE, "--yes", "train.py", project / "out").expect(2)
    assert "out/model.pt" in output
    assert "a drill lets the script write only" in output
