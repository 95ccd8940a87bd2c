"""The [launch] table of resil.toml."""

import os

import pytest

from harness import BIN

FOR_SUBMIT = 'max-restarts = 7\nnproc-per-node = 5\npartition = "a100"\n[profiles.big]\ngpus = 8\n'
FOR_LAUNCH = '[launch]\nnproc-per-node = 2\nmax_restarts = 3\ninit = ["echo stored"]\n'
USING = "[resil] using the launch settings in "


def dry_run(work, *args, status=0, **kwargs):
    work.script("pass")
    return work.launch("--dry-run", *args, "train.py", **kwargs).expect(status)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("resil.toml", FOR_SUBMIT + FOR_LAUNCH),
        ("pyproject.toml", FOR_LAUNCH.replace("[launch]", "[tool.resil.launch]")),
    ],
)
def test_launch_reads_its_table_and_says_so(work, file, text):
    work.write(file, text)
    output = dry_run(work)
    assert output.startswith(f"{USING}{file}\n")
    assert output.count(USING) == 1
    for expected in (" WORLD_SIZE=2\n", "MAX_RESTARTS=3\n", "echo stored"):
        assert expected in output


@pytest.mark.parametrize(
    ("text", "args"),
    [(FOR_SUBMIT, []), ("nonsense = 1", []), (FOR_LAUNCH, ["--no-settings"])],
)
def test_what_is_not_for_launch_changes_nothing(work, text, args):
    work.write("resil.toml", text)
    output = dry_run(work, *args)
    assert " WORLD_SIZE=1\n" in output
    assert "MAX_RESTARTS=0\n" in output
    assert "[resil]" not in output


def test_what_is_typed_wins_or_adds(work):
    work.write("resil.toml", FOR_LAUNCH)
    env = {"PET_MAX_RESTARTS": "4", "CUDA_VISIBLE_DEVICES": "5,6,7"}
    output = dry_run(work, "--devices=2", "--init=echo typed", env=env)
    assert " WORLD_SIZE=1\n" in output
    assert "MAX_RESTARTS=4\n" in output
    assert output.index("echo stored") < output.index("echo typed")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time = 12h", "Text needs quotes"),
        ("[launch]\nlog-dir = '$NO_SUCH/logs'", "log-dir names $NO_SUCH, which is not set"),
        pytest.param("a." * 2000 + "a = 1", "over 32 levels", id="a long key"),
        pytest.param("a = { " + "'b'." * 5000 + "c = 1 }", "over 32 levels", id="in a table"),
        pytest.param("a = " + "[" * 5000, "over 32 levels", id="deep lists"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="a large file"),
        ("[launch]\ngrace = 12s", "Text needs quotes"),
        ("a = 1\r[launch]\rgrace = 1", "cannot read"),
        ("[launch]\nmax-restart = 1", "'max-restart' in [launch]; did you mean 'max-restarts'?"),
        ("[launch]\npartition = 'a'", "'partition' in [launch]"),
        ("[launch]\nrun-dir = 'a'", "run-dir can be given only on the command line"),
        ("[launch]\ngrace = 'soon'", "resil.toml: grace: 'soon' is not a duration"),
        ("[launch]\nmax-restarts = 1.5", "resil.toml: max-restarts takes a whole number"),
        ("[launch]\nrenew-restarts = 'yes'", "takes true or false"),
        ("launch = 1", "write [launch] as a table"),
    ],
)
def test_a_mistake_is_one_line(work, text, message):
    work.write("resil.toml", text)
    (line,) = dry_run(work, status=2).splitlines()
    assert message in line


def test_a_submitted_job_never_reads_the_table(work):
    work.script("mark(f'rank-{rank()}')")
    work.write("resil.toml", 'cluster = "local"\n' + FOR_LAUNCH)
    work.start(BIN / "resil", "submit", "--wait", "train.py").expect(0)
    work.await_no_process()
    assert [file.name for file in work.path.glob("rank-*")] == ["rank-0"]


@pytest.mark.thorough
def test_a_drill_launches_with_the_table(work):
    work.script('assert os.environ["WORLD_SIZE"] == "2"')
    work.write("resil.toml", FOR_LAUNCH + 'time-limit = "1h"\nnnodes = 4\nnode-rank = 1')
    output = work.start(BIN / "resil", "drill", "--yes", "train.py").expect(2)
    assert "the script made 0 optimizer steps" in output
    assert output.count(USING) == 1


@pytest.mark.parametrize(
    ("stored", "typed", "world_size"),
    [
        ("nnodes = 2\nnode-rank = 1", "--standalone", 1),
        ("standalone = true", "--nnodes=2 --master=127.0.0.1", 2),
        ("", "--grace= --run-mode=", 1),  # An unset shell variable gives these.
    ],
)
def test_the_command_line_can_override_where_a_job_runs(work, stored, typed, world_size):
    work.write("resil.toml", f"[launch]\n{stored}")
    assert f" WORLD_SIZE={world_size}\n" in dry_run(work, *typed.split())


def test_a_misspelt_table_gets_a_warning(work):
    work.write("resil.toml", "[lauch]\nmax-restarts = 3")
    assert "has no [launch] table, but it has [lauch]" in dry_run(work)


@pytest.mark.system
def test_another_users_file_in_a_public_folder_is_not_read(work):
    """As in /tmp. Its `init` lines would run as us."""
    os.chown(work.write("resil.toml", FOR_LAUNCH), 12345, 12345)
    assert USING in dry_run(work)
    work.path.chmod(0o1777)
    assert "echo stored" not in dry_run(work)


def test_a_path_is_expanded_as_on_the_command_line(work):
    work.script('mark("state", os.environ["RESIL_STATE_DIR"])')
    keys = 'auto-resume = true\ncheckpoint-dir = "$SCRATCH/state"\nlog-dir = "~/logs"\ntee = 3'
    work.write("resil.toml", f"[launch]\n{keys}")
    work.launch("train.py", env={"SCRATCH": f"{work.path}/big", "HOME": f"{work.path}/me"}).expect(
        0
    )
    assert (work / "state").read_text().startswith(f"{work.path}/big/state/")
    assert (work / "me/logs").is_dir()


def test_state_in_a_folder_that_is_named_like_a_variable_stays_in_use(work):
    work.write("$SCRATCH/state/kept", "")
    work.write("resil.toml", '[launch]\ncheckpoint-dir = "$SCRATCH/state"')
    assert "using the folder that is named $SCRATCH/state" in dry_run(work)


def test_an_init_of_several_lines_ends_at_the_first_that_fails(work):
    work.script("mark('trained')")
    assert work.launch("--init=cd missing\ntrue", "train.py").wait()
    assert not (work / "trained").exists()
