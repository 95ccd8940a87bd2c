"""The interfaces that users of PaddlePaddle's launcher come with."""

import json
import os
import signal
import sys

import pytest

from harness import BIN


def test_a_tuner_gives_each_trial_a_time_limit_in_one_process(work):
    work.script("""
        mark(sys.argv[1], os.environ["TRIAL"])
        sys.argv[1] == "quick" or idle()
    """)
    work.write(
        "tuner.py",
        """
        import signal
        from kit import await_mark
        from resil.launch import *

        class Trial(Controller):
            def build_job(self):
                self.join_job(workers=self.pod_replicas())

            def build_pod(self):
                for _ in range(self.pod_replicas()):
                    self.add_container(self.new_container(env={"TRIAL": 7}, log="trial.log"))

            def watch(self):
                name = self.options.entrypoint.args[0]
                self.save_pod_log(f"{name} has --api-key=abcdefgh")
                self.save_pod_env()
                assert isinstance(self, ControllerBase) and isinstance(self.watcher, Watcher)
                self.watcher.stop()
                if name == "alarm":
                    await_mark(name)
                    signal.alarm(1)
                super().watch()

        for name, limit_s in (("slow", 1), ("alarm", None), ("quick", 300)):
            options = LaunchOptions(
                entrypoint=Entrypoint.script("train.py", name),
                nproc_per_node=2,
                time_limit_s=limit_s,
                run_dir="run",
                run_mode=ControllerMode.COLLECTIVE,
            )
            print("status", Trial(options).run())
        """,
    )
    lines = work.python("tuner.py").expect(0).splitlines()
    assert [line for line in lines if "status " in line[:7]] == ["status 75"] * 2 + ["status 0"]
    assert "alarm has --api-key=***" in (work / "run/pod.log").read_text()
    assert json.loads((work / "run/env/container-1.json").read_text())["TRIAL"] == "7"
    assert (work.events("usage"), (work / "quick").read_text()) == ([], "7")


def test_ipu_mode_builds_popruns_command(work):
    work.write("bin/poprun", '#!/bin/sh\nprintf "%s\\n" "$@" > recorded').chmod(0o755)
    site = ["--hosts=a, b", "--nproc_per_host=1", "--ipu_partition=pod16", "--vipu_server=10.0.0.1"]
    command = ["--devices", "8", "ipu", *site, "--ipus_per_replica=2", "train.py", "--tag", "$a b"]
    assert "needs poprun" in work.launch(*command).expect(2)
    env = {"PATH": f"{work / 'bin'}:{os.environ['PATH']}"}
    work.launch(*command, env=env).expect(0)
    assert (work / "recorded").read_text().splitlines() == [
        *["--num-instances=2", "--num-replicas=4", "--ipus-per-replica=2", "--host=a,b"],
        *["--vipu-partition=pod16", "--vipu-server-host=10.0.0.1", "--update-partition=no"],
        *["--vipu-server-timeout=120", "--print-topology=yes", "--numa-aware=yes"],
        "--mpi-local-args=-x PADDLE_TRAINERS_NUM=2 -x PADDLE_TRAINER_ENDPOINTS=a:8090,b:8090",
        *(
            f"--instance-mpi-local-args={n}:-x PADDLE_TRAINER_ID={n} "
            f"-x PADDLE_CURRENT_ENDPOINT={host}:8090 -x PADDLE_RANK_IN_NODE=0"
            for n, host in enumerate("ab")
        ),
        *[str(BIN / os.path.basename(sys.executable)), "train.py", "--tag", "$a b"],
    ]
    assert "do not divide" in work.launch("--devices=6", *command[2:], env=env).expect(2)


def test_paddles_variables_are_set_only_when_asked(work):
    work.script("pass")
    assert "PADDLE_" not in work.launch("--dry-run", "train.py").expect(0)
    shown = work.launch("--dry-run", "--paddle", "--nproc-per-node=2", "train.py").expect(0)
    assert "PADDLE_TRAINER_ID=1\n" in shown
    shown = work.launch("--dry-run", "--paddle", "--trainer-num=2", "train.py").expect(0)
    assert (shown.count("TRAINING_ROLE=TRAINER"), shown.count("PADDLE_TRAINERS_NUM=2")) == (2, 3)


COLLECTIVE = """
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()
    paddle.seed(0)
    model = paddle.DataParallel(paddle.nn.Linear(4, 1))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    paddle.seed(1 + dist.get_rank())
    losses = []
    for step in range(40):
        x = paddle.randn([8, 4])
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
        if step == 5 and not attempt():
            mark(f"trainer-{dist.get_rank()}", os.getpid())
            idle()
    mark(f"result-{dist.get_rank()}", [losses[-1] < losses[0] / 10, model.parameters()[0].tolist()])
"""
PS = """
    import numpy as np
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    x, y = (paddle.static.data(name, [None, size]) for name, size in (("x", 4), ("y", 1)))
    loss = paddle.mean(paddle.square(paddle.static.nn.fc(x, 1) - y))
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    strategy.a_sync_configs = {"k_steps": 5}
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.02), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    else:
        executor, losses = paddle.static.Executor(paddle.CPUPlace()), []
        executor.run(paddle.static.default_startup_program())
        fleet.init_worker()
        for _ in range(300):
            time.sleep(0.01)  # The gradients go to the server in the background.
            data = np.random.randn(64, 4).astype("float32")
            feed = {"x": data, "y": data.sum(1, keepdims=True)}
            losses += executor.run(feed=feed, fetch_list=[loss])
            if len(losses) == 5 and not attempt():
                mark(f"trainer-{fleet.worker_index()}", os.getpid())
                idle()
        mark(f"result-{fleet.worker_index()}", [bool(losses[-1] < 0.1), fleet.worker_num()])
        fleet.stop_worker()
"""


@pytest.mark.paddle
@pytest.mark.parametrize(
    ("script", "option"),
    [(COLLECTIVE, "--nproc-per-node=2"), (PS, "--trainer-num=2")],
    ids=["collective", "servers"],
)
def test_a_real_script_trains_and_restarts_after_a_kill(work, script, option):
    work.script(script)
    env = {"PYTHON_EXEC": os.environ["PADDLE_PYTHON"]}
    job = work.launch("--paddle", "--max-restarts=1", option, "train.py", env=env)
    job.await_mark("trainer-0")
    os.kill(int(job.await_mark("trainer-1")), signal.SIGKILL)
    assert "1 was killed by SIGKILL" in job.expect(0)
    first, second = ((work / f"result-{rank}").read_text() for rank in range(2))
    assert first == second
    assert first.startswith("[True, ")
