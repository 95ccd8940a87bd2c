"""Entry points, the workers' environment, devices, init commands and resume arguments."""

import json
import os
import socket

import pytest

from cluster import free_port
from harness import BIN

TWO = "--nproc-per-node=2"
DUMP = "import json\nmark(f'dump-{rank()}', json.dumps({**os.environ, 'argv': sys.argv[1:]}))"
ALL_REDUCE = """
    def main():
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(int(sys.argv[1]))
        dist.all_reduce(total)
        print("total", total.item())
        dist.destroy_process_group()
    main()
"""


def dumps(work, ranks=2):
    return [json.loads((work / f"dump-{rank}").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize(
    "meeting",
    [
        "os.environ['MASTER_PORT'] = sys.argv[1]; dist.init_process_group('gloo')",
        "dist.init_process_group('gloo', f'tcp://127.0.0.1:{sys.argv[1]}', None, 2, rank())",
    ],
)
def test_a_script_that_chooses_its_own_port_meets_there_in_each_attempt(work, meeting):
    work.script(f"""
        import torch, torch.distributed as dist
        {meeting}
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(total := torch.tensor(1))
        print("total", total.item())
        dist.destroy_process_group()
    """)
    assert "total 2" in work.launch(TWO, "--max-restarts=1", "train.py", free_port()).expect(0)


def test_workers_get_torchruns_environment_and_arguments(work):
    work.script(DUMP)
    command = [TWO, "--role=r", "--max_restarts=2", "train.py", "--tee", "x${local_rank}", "--help"]
    work.start(BIN / "torchrun", *command).expect(0)
    theirs = dumps(work)
    work.launch(*command).expect(0)
    for our, their in zip(dumps(work), theirs, strict=True):
        for name in (
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_ERROR_FILE",
        ):
            assert our.pop(name)
            del their[name]
        assert our.pop("POD_NAME") == socket.gethostname()
        del our["RESIL_RUN_DIR"], our["RESIL_LINK"], our["TORCHELASTIC_TIMER_FILE"]
        del our["RESIL_LAUNCH_ID"]
        # With torchrun's value, an update could run on the gradients of an aborted collective.
        del their["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in our
        # torchrun's own `import torch` sets some; the workers' imports would too.
        assert our == {name: value for name, value in their.items() if name in our}
        assert not [
            name for name in their.keys() - our.keys() if "TORCH" in name and "INDUCTOR" not in name
        ]


@pytest.mark.thorough
def test_busy_port(work):
    work.script("    import torch\n" + ALL_REDUCE)
    jobs = [work.start(BIN / "resil", "launch", TWO, "train.py", n) for n in (1, 10)]
    assert [job.expect(0).count(f"total {n}\n") for job, n in zip(jobs, (2, 20), strict=True)] == [
        2,
        2,
    ]


@pytest.mark.thorough
@pytest.mark.cold
def test_the_store_works_when_torch_is_imported_late_and_is_fresh_after_a_restart(work):
    work.script(ALL_REDUCE + "    sys.exit(not attempt())")
    output = work.launch(TWO, "--max-restarts=1", "train.py", 3).expect(0)
    assert output.count("\ntotal 6") >= 3
    assert "add --preload torch" in output


# With no torch in the worker yet, a host has to import it, which leaves time to kill it.
KILL_STARTING_HOSTS = """
    import socket, psutil

    def await_host():
        launcher = next(each for each in psutil.Process().parents() if "launch" in each.cmdline())
        while True:
            for each in launcher.children(recursive=True):
                try:
                    if each.name() == "resil-store" and each not in killed:
                        return each
                except psutil.NoSuchProcess:
                    pass
            time.sleep(0.005)

    killed = []
    if not attempt():
        with socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
            for _ in range(int(sys.argv[1])):
                killed.append(await_host())
                killed[-1].kill()
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("joined in attempt", attempt())
"""


@pytest.mark.thorough
@pytest.mark.cold
@pytest.mark.parametrize(("deaths", "attempt"), [(1, 0), (3, 1)])
def test_no_worker_waits_for_a_store_whose_host_died_before_serving(work, deaths, attempt):
    work.script(KILL_STARTING_HOSTS)
    output = work.launch("--max-restarts=1", "train.py", deaths).expect(0)
    assert f"joined in attempt {attempt}" in output
    is_the_cause = "died because the process that serves the workers' store" in output
    assert is_the_cause == bool(attempt)


def test_the_store_outlives_rank_0(work):
    work.script(
        """
        import torch.distributed as dist
        store, _, _ = next(dist.rendezvous("env://"))
        if rank() == 0:
            store.set("pid", str(os.getpid()))
            os._exit(0)
        while os.path.exists(f"/proc/{store.get('pid').decode()}"):
            time.sleep(0.01)
        print("count", store.add("count", 1))
        """
    )
    assert "count 1" in work.launch(TWO, "train.py").expect(0)


def test_shell_scripts_binaries_and_run_path(work):
    work.write("run.sh", 'echo "shell $RANK $1"')
    assert "shell 1 a b" in work.launch(TWO, "run.sh", "a b").expect(0)
    assert "shell 0 x" in work.launch("--no-python", "run.sh", "x").expect(0)
    assert "binary 1" in work.launch(TWO, "--no_python", "echo", "binary", "${local_rank}").expect(
        0
    )
    assert "found" in work.launch("/bin/echo", "found").expect(0)
    script = work.script("print(__name__)")
    assert "__main__" in work.launch("--run-path", "--no-python", script).expect(0)


def test_a_command_line_larger_than_a_socket_buffer(work):
    work.script("print(sum(map(len, sys.argv[1:])))\nsys.exit(not attempt())")
    output = work.launch("--max-restarts=1", "train.py", *["é" * 50_000] * 6).expect(0)
    assert output.count("\n300000\n") == 2


def test_coverage(work):
    import coverage

    work.script("if rank() == 0:\n    x = 0\nelse:\n    x = 1\nif rank() > 5:\n    x = 2")
    work.launch(TWO, "train.py", env={"WITH_COVERAGE": "ON"}).expect(0)
    measured = coverage.Coverage(data_file=work / ".coverage")
    measured.combine([str(work.path)])
    assert sorted(measured.get_data().lines(str(work / "train.py"))) == [1, 2, 3, 5, 6]


def test_init_commands_run_once_in_order(work):
    work.script("print(Path('order').read_text().split())\nsys.exit(not attempt())")
    inits = ["--init", "echo a >> order", "--init", "echo b >> order"]
    assert work.launch(*inits, "--max-restarts=1", "train.py").expect(0).count("\n['a', 'b']") == 2


def test_a_failed_init_command_starts_nothing_more(work):
    work.script("mark('started')")
    job = work.launch("--init", "echo no data; exit 5", "--init", "touch started", "train.py")
    assert "Root cause: init-0 exited with status 5" in job.expect(5)
    assert not (work / "started").exists()


def test_dry_run_prints_and_starts_nothing(work):
    work.script("mark('started')")
    job = work.launch("--dry-run", TWO, "--init=touch started", "train.py", "a b", "${local_rank}")
    output = job.expect(0)
    assert "-u train.py 'a b' 1\n" in output
    assert "    WORLD_SIZE=2\n" in output
    assert not (work / "started").exists()
    assert not (work / "run").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--devices=0,2"], [("0", "4,GPU-ab"), ("1", "4,GPU-ab")]),
        (["--devices=2,1", "--virtual-local-rank"], [("0", "GPU-ab"), ("0", "5")]),
        ([TWO, "--virtual_local_rank"], [("0", "4"), ("0", "5")]),
    ],
)
def test_devices(work, options, expected):
    work.script(DUMP)
    work.launch(*options, "train.py", env={"CUDA_VISIBLE_DEVICES": "4,5,GPU-ab"}).expect(0)
    assert [(env["LOCAL_RANK"], env["CUDA_VISIBLE_DEVICES"]) for env in dumps(work)] == expected


@pytest.mark.parametrize("word", ["cpu", "auto"])
def test_one_worker_for_each_cpu(work, word):
    work.script("pass")
    job = work.launch(
        "--dry-run", "--nproc-per-node", word, "train.py", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert f" WORLD_SIZE={len(os.sched_getaffinity(0))}\n" in job.expect(0)


@pytest.mark.thorough
def test_numa_binding_uses_torchs_own_choice_of_cpus(work):
    """This is the test of our one private call into torch. The patches stand in for two GPUs."""
    cpu = max(os.sched_getaffinity(0))
    work.write(
        "gpus/sitecustomize.py",
        f"""
        import os
        if "devices" in os.environ.get("RESIL_BOOT", ""):
            import torch, torch.numa.binding as binding
            torch.cuda.is_available = lambda: True
            torch.cuda.device_count = lambda: 2
            binding._get_numa_node_index_for_gpu_index = lambda gpu_index: 0
            binding._get_allowed_cpu_indices_for_current_thread = lambda: {{{cpu}}}
        """,
    )
    work.script("print('on', os.sched_getaffinity(0))")
    job = work.launch(
        "--nproc-per-node=gpu", "--numa-binding=node", "train.py", env={"PYTHONPATH": "gpus"}
    )
    assert job.expect(0).count(f"on {{{cpu}}}") == 2


RESUME = ["--resume-args", "--resume {checkpoint}", "--resume-if", "out/*.pt"]


def checkpoints(work, *names):
    for age, name in enumerate(names):
        os.utime(work.write(f"out/{name}", ""), (age, age))


def test_resume_arguments_are_appended_once_the_pattern_matches(work):
    (work / "out").mkdir()
    work.script("print(sys.argv[1:])\nPath('out/a b.pt').touch()\nsys.exit(not attempt())")
    work.launch("--max-restarts=1", *RESUME, "train.py", "{checkpoint}").expect(0)
    assert (work / "run/rank-0.log").read_text().splitlines() == [
        "['{checkpoint}']",
        "['{checkpoint}', '--resume', 'out/a b.pt']",
    ]
    assert work.warm_starts() == [False, True]


def test_a_script_that_dies_before_progress_goes_back_one_match_and_no_further(work):
    checkpoints(work, "z.pt", "b.pt", "c.pt")
    work.script("print(sys.argv[-1])\nos._exit(attempt() < 2)")
    output = work.launch("--max-restarts=2", *RESUME, "train.py").expect(0)
    assert (work / "run/rank-0.log").read_text().split() == ["out/c.pt", "out/b.pt", "out/b.pt"]
    assert output.count("no step was made from out/c.pt; going back to out/b.pt") == 1


def test_run_dir_and_run_id_stay_the_same_across_restarts_and_reruns(work):
    work.script(
        """
        print(*sys.argv[1:])
        Path(sys.argv[1]).touch()
        sys.exit(not attempt())
        """
    )
    command = ["--max-restarts=1", "--resume-args=again", "--resume-if={run_dir}/*.pt"]
    for _ in range(2):
        work.launch(*command, "train.py", "{run_dir}/{run_id}.pt", "${run_id}{other}").expect(0)
    run_id = json.loads((work / "run/run.json").read_text())["run_id"]
    first = f"{work.path}/run/{run_id}.pt ${{run_id}}{{other}}"
    assert (work / "run/rank-0.log").read_text().splitlines() == [first] + [f"{first} again"] * 3
