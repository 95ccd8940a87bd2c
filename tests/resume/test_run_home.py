"""Which folder a command takes up, and that no launch deletes what is in one.

Most of this is the launcher's work, so the state is a stored sample and the script needs no torch.
"""

import json
import re
import shutil

import pytest
import torch

from cluster import Cluster, expect_all, free_port
from harness import BIN, RELEASE, Workspace
from resil.core import signature
from resil.launch._policy.hang_limit import HangLimit
from resil.launch._spec.flags import launch_options

STATE = RELEASE.parent / "auto-resume-v1" / "loop-36dcc13c"

# It leaves a checkpoint as training would, and says what it was given.
PRETENDER = f"""
import shutil
from resil.core.ipc.link import launcher_link
home = Path(os.environ["RESIL_STATE_DIR"])
print("resumes" if (home / "{STATE.name}").exists() else "starts", os.environ["PYTHONHASHSEED"])
if "typo" in sys.argv or os.path.exists("typo"):
    sys.exit(1)
shutil.copytree("{STATE}", home / "{STATE.name}", dirs_exist_ok=True)
launcher_link().send("training", has_ended=os.path.exists("finish"))
sys.exit(0 if os.path.exists("finish") else 75)
"""


def launch(work, *words, status=75, env=None):
    command = BIN / "resil", "launch", "--auto-resume", "--max-restarts=0"
    return work.start(*command, *(words or ["train.py"]), env=env).expect(status)


def resil(work, *words, status=0):
    return work.start(BIN / "resil", *words).expect(status)


def seed_in(output):
    return re.search(r"(?:starts|resumes) (\d+)", output)[1]


def checkpoints(work):
    return sorted(work.path.rglob("step-*"))


@pytest.mark.parametrize("how", ["again", "--fresh"])
def test_starting_anew_sets_the_old_state_aside(work, how):
    work.script(PRETENDER)
    if how == "again":
        work.write("finish", "")
    launch(work, status=0 if how == "again" else 75)
    before = checkpoints(work)
    work.write("typo", "")
    output = launch(work, *[how] * (how != "again"), "train.py", status=1)
    assert "starts" in output
    assert checkpoints(work) == before != []
    place = re.search(r"\(\d[\d.]* kB\) is set aside in (\S+)", output)[1].rstrip(",;")
    for folder in ([place], []):
        assert "set aside" in resil(work, "checkpoints", *folder, "--export=model.pt")
        assert torch.load(work / "model.pt")["step"] == 8

    (work / "typo").unlink()
    (work / "finish").unlink(missing_ok=True)
    assert "starts" in launch(work)
    assert "resumes" in launch(work)
    assert "set aside" not in resil(work, "checkpoints", "--export=model.pt")


@pytest.mark.system
def test_in_a_store_nothing_is_deleted_either(work, bucket):
    work.script("print(os.environ['RESIL_STATE_DIR'])\nsys.exit(75)")
    words = f"--checkpoint-dir={bucket.url}", "train.py"
    home = re.search("^s3://(.*)", launch(work, *words), re.MULTILINE)[1]
    bucket.files.put(str(STATE), f"{home}/{STATE.name}", recursive=True)
    bucket.files.pipe(f"{home}/notes.txt", b"mine")
    before = set(bucket.objects())
    output = launch(work, "--fresh", *words)
    assert set(bucket.objects()) > before
    assert f"kB) is set aside in s3://{home}" in output
    assert f"{home}\n" not in launch(work, *words)
    resil(work, "checkpoints", f"s3://{home}", "--export=model.pt")


def test_a_submitted_job_starts_anew_only_once(work):
    work.script(PRETENDER)
    env = {"RESIL_EXPERIMENT": "0123456789ab"}
    for run_id, expected in ("a", "starts"), ("b", "starts"), ("b", "resumes"):
        words = "--fresh", f"--rdzv-id={run_id}", "--checkpoint-dir=state", "train.py"
        assert expected in launch(work, *words, env=env)


def test_a_script_that_exits_0_before_its_loop_has_not_finished_the_run(work):
    work.script("os.path.exists('skip') and sys.exit()\n" + PRETENDER)
    launch(work)
    work.write("skip", "")
    assert "the run is not finished" in launch(work, status=0)
    (work / "skip").unlink()
    assert "resumes" in launch(work)


def flip_a_bit_of_the_seed(text):
    at = re.search(r'"seed": \d+', text).end() - 1
    return text[:at] + chr(ord(text[at]) ^ 1) + text[at + 1 :]


@pytest.mark.parametrize("damage", [None, flip_a_bit_of_the_seed, lambda text: text[:40]])
def test_a_damaged_or_missing_record_is_named_and_mended(work, damage):
    work.script(PRETENDER)
    seed = seed_in(launch(work))
    (record,) = work.path.rglob("resume.json")
    record.write_text(damage(record.read_text())) if damage else record.unlink()
    output = launch(work)
    assert f"resumes {seed}" in output
    assert "resume.json" in output
    assert "resume.json" not in launch(work)


def test_state_with_no_record_at_all_is_refused_and_kept(work):
    work.script(PRETENDER)
    launch(work)
    for record in work.path.rglob("resume*.json"):
        record.unlink()
    assert "--resume-anyway" in launch(work, status=2)
    resil(work, "checkpoints", "--export=model.pt")
    assert "resumes" in launch(work, "--resume-anyway", "train.py")


@pytest.mark.parametrize("state", [".resil/resume", "../elsewhere"])
def test_a_project_that_is_moved_keeps_its_runs(work, state):
    def launch_in(name, *words):
        project = Workspace(work / name)
        project.script(PRETENDER)
        words = f"--checkpoint-dir={state}", project / "train.py", f"--data={project / 'data'}"
        return launch(project, *words)

    seed = seed_in(launch_in("old"))
    assert "starts" in launch_in("another")
    (work / "old").rename(work / "new")
    assert f"resumes {seed}" in launch_in("new")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_record_is_found_after_a_move(work, version):
    home = work / ".resil/resume" / signature("/gone/train.py", [])
    shutil.copytree(STATE, home / STATE.name)
    record = shutil.copy(RELEASE.parent / f"auto-resume-v{version}/resume.json", home)
    with open(record) as file:
        seed = json.load(file)["seed"]
    work.script(PRETENDER)
    assert f"resumes {seed}" in launch(work)


def test_a_new_run_names_an_unfinished_one_of_its_script(work):
    work.script(PRETENDER)
    shutil.copy(work / "train.py", work / "other.py")
    launch(work, "train.py", "--workers", "2")
    output = launch(work, "train.py", "--workers", "4")
    assert re.search(r"step 0.* unfinished .*train.py --workers 2", output)
    assert "unfinished" not in launch(work, "other.py")
    assert "unfinished" not in launch(work, "train.py", "--workers", "2")


def test_the_state_is_private(work):
    work.script(PRETENDER)
    launch(work, "--checkpoint-dir=.", "train.py")
    (record,) = work.path.rglob("resume.json")
    assert record.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (["--auto-resume", "train.py", "--node_rank=1"], "runs train.py --node_rank=1"),
        (["--auto-resume", "--checkpoint-dir=local", "train.py"], "that all nodes share"),
        (["train.py"], "has no --auto-resume"),
    ],
)
def test_nodes_that_are_not_one_run_all_refuse_before_the_script(work, second, said):
    work.script("mark('started')")
    cluster, alike = Cluster(work, "c10d", free_port()), ["--nnodes=2"]
    first = "--auto-resume", "train.py"
    nodes = [cluster.node(*alike, script=words) for words in (first, second)]
    for output in expect_all(nodes, 2):
        assert said in output
    assert not (work / "started").exists()


def test_a_late_node_of_another_run_is_turned_away_and_the_job_goes_on(work):
    work.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        assert os.environ["WORLD_SIZE"] == "1"
        ready()
        await_mark("finish")
    """)
    cluster, options = Cluster(work, "c10d", free_port()), ("--nnodes=1:2", "--auto-resume")
    first = cluster.node(*options, conf="last_call_timeout=0")
    first.await_ready(ranks=1)
    assert "not part of its run" in cluster.node(*options, "--checkpoint-dir=local").expect(1)
    work.write("finish", "")
    assert "AssertionError" not in first.expect(0)


def test_clean_takes_a_run_whole_or_leaves_it_whole(work):
    def left():
        return [len(list(work.path.glob(f".resil/{each}"))) for each in ("runs/2*", "resume/[!.]*")]

    work.script(PRETENDER)
    launch(work, "train.py", "unfinished")
    for status in (75, 75, 0):
        if not status:
            work.write("finish", "")
        launch(work, status=status)
    resil(work, "clean", "--remove=runs")
    assert left() == [1, 1]
    resil(work, "clean", "--remove=runs", "--state=failed")
    assert left() == [0, 0]


def test_clean_takes_the_launches_of_a_plain_run_together(work):
    work.script("sys.exit(0 if os.path.exists('finish') else 75)")
    for status in (75, 75, 0):
        if not status:
            work.write("finish", "")
        resil(work, "launch", "train.py", status=status)
    assert " in 3 folders" in resil(work, "clean", "--remove=runs")


@pytest.mark.parametrize("trouble", ["damage", "notes.txt", "../final.pt"])
def test_clean_keeps_the_only_good_checkpoint_and_what_is_not_its_own(work, trouble):
    work.script(PRETENDER)
    work.write("finish", "")
    launch(work, status=0)
    (old,) = checkpoints(work)
    new = shutil.copytree(old, old.with_name("step-000009"))
    manifest = new / "resil.json"
    manifest.write_text(manifest.read_text().replace('"step": 8', '"step": 9'))
    if trouble == "damage":
        data = (new / "__0_0.distcp").read_bytes()
        (new / "__0_0.distcp").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    else:
        (old / trouble).write_text("mine")
        resil(work, "clean", "--remove=runs")
    resil(work, "clean", "--remove=checkpoints")
    assert checkpoints(work) == ([new] if trouble == "../final.pt" else [old, new])


def test_a_damaged_run_folder_is_named(work):
    work.script("pass")
    work.launch("--rdzv-id=first", "train.py").expect(0)
    work.write("run/run.json", (work / "run/run.json").read_text().replace("first", "girst"))
    assert "run.json is damaged" in work.launch("train.py").expect(0)


@pytest.mark.parametrize(("given", "kills"), [({}, True), ({"hang_timeout": "warn"}, False)])
def test_hangs_are_acted_on_unless_the_user_says_otherwise(given, kills):
    options = launch_options({"auto_resume": True, **given}, "train.py", [])
    assert HangLimit(options).kills == kills


@pytest.mark.parametrize(("given", "status"), [([], 1), (["--nonfinite=warn"], 0)])
def test_one_nan_in_any_weight_stops_the_run_unless_the_user_says_otherwise(work, given, status):
    work.script("""
        import torch
        weights = torch.nn.ParameterList([torch.zeros(9000), torch.zeros(2)])
        optimizer = torch.optim.SGD(weights.parameters())
        for step in range(300):
            weights[1].sum().backward()
            optimizer.step()
            weights[0].data[8000] = float("nan") if step == 299 else 0
    """)
    output = work.launch("--auto-resume", *given, "train.py").expect(status)
    assert "weights.0 is not finite after step 300" in output
