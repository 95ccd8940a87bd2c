import json
import re
import subprocess
import sys

import pytest

from cluster import Cluster, expect_all, free_port
from harness import EXAMPLES


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


@pytest.mark.thorough
def test_the_parameter_server_example_trains(work):
    job = work.launch("--run-mode=ps", "--server-num=2", EXAMPLES / "parameter_server.py")
    (loss,) = losses(job.expect(0))
    assert loss < 0.01


@pytest.mark.thorough
def test_the_rpc_example_trains(work):
    job = work.launch("--run-mode=rpc", "--nproc-per-node=2", EXAMPLES / "rpc.py")
    (loss,) = losses(job.expect(0))
    assert loss < 0.1


@pytest.mark.thorough
def test_servers_last_until_the_trainers_of_every_node_are_done(work):
    work.script("""
        import json
        name = os.environ["RESIL_WORKER_NAME"]
        if name.startswith("server"):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(mark(f"stopped-{name}") or 1))
        mark(name, json.dumps(dict(os.environ)))
        if name.startswith("server"):
            idle()
        await_mark("server0"), await_mark("server1")
        if name == "trainer3":
            await_mark("finish")
    """)
    nodes = Cluster(work, "c10d", free_port()).nodes(2, "--server-num=1", "--trainer-num=2")
    env = json.loads(nodes[0].await_mark("trainer3"))
    nodes[0].until(lambda: (work / "trainer1").exists() and work.events("usage"), "the others")
    assert not list(work.path.glob("stopped-*"))
    work.write("finish", "")
    expect_all(nodes, 0)
    assert len(list(work.path.glob("stopped-*"))) == 2
    assert [env[name] for name in ("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "RANK")] == [
        *("trainer", "3", "4", "5")
    ]
    assert env["RESIL_TRAINER_ENDPOINTS"].split(",")[3] == env["RESIL_ENDPOINT"]
    assert len(set(env["RESIL_SERVER_ENDPOINTS"].split(","))) == 2


def test_a_server_that_fails_is_the_root_cause(work):
    work.script('sys.exit(5) if os.environ["ROLE_NAME"] == "server" else idle()')
    assert "Root cause: server-0 exited" in work.launch("--run-mode=ps", "train.py").expect(5)


def test_a_plug_in_package_adds_a_mode(work):
    work.write(
        "plug/pyproject.toml",
        """
        build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}
        [project]
        name = "twice"
        version = "1"
        entry-points."resil.run_modes" = {twice = "twice:Twice", broken = "twice:Missing"}
        """,
    )
    work.write(
        "plug/twice.py",
        """
        from resil.launch import Controller

        class Twice(Controller):
            def build_pod(self):
                for index in range(2):
                    self.add_container(self.entrypoint_for(index), env={"RANK": index})
        """,
    )
    install = "-m pip install -q --no-index --no-build-isolation --no-deps --target site ./plug"
    subprocess.run([sys.executable, *install.split()], cwd=work.path, check=True, timeout=170)
    work.script("ready()")
    env = {"PYTHONPATH": str(work / "site")}
    work.launch("--run-mode=twice", "train.py", env=env).expect(0)
    assert len(list(work.path.glob("ready-*"))) == 2
    assert "cannot be loaded" in work.launch("--run-mode=broken", "train.py", env=env).expect(2)


@pytest.mark.parametrize("progress", ["a checkpoint", "a server's steps"])
def test_restarts_are_renewed_by_progress_in_ps_mode(work, progress):
    work.script(f"""
        from resil.core.ipc.link import launcher_link
        if os.environ["ROLE_NAME"] == "server":
            for _ in range(attempt() + 1 if "steps" in {progress!r} else 0):
                launcher_link().counters.count_step()
            ready()
            idle()
        await_mark(f"ready-0-{{attempt()}}")
        if "checkpoint" in {progress!r}:
            mark(f"{{attempt()}}.pt")
        os._exit(int(attempt() < 3))
    """)
    resume = ["--resume-args={checkpoint}", "--resume-if=*.pt"]
    work.launch(
        "--run-mode=ps", "--max-restarts=1", "--renew-restarts", *resume, "train.py"
    ).expect(0)
