"""Hydra scripts that know nothing of resil."""

import json
import signal

import pytest

from harness import BIN, wait_until
from hydra_plugins.resil_launcher import ResilConf
from hydra_plugins.resil_launcher._keys import config_from

RESIL = ["train.py", "-m", "hydra/launcher=resil", "hydra.launcher.array_parallelism=4"]


@pytest.fixture(autouse=True)
def project(work):
    work.write(
        "conf/config.yaml",
        "x: 0\nseed: 0\ncrash: false\nhold: false\nout: ${hydra:runtime.output_dir}",
    )
    work.script("""
        import hydra

        @hydra.main("conf", "config", version_base=None)
        def main(cfg):
            with open(f"{cfg.out}/visits", "a") as file:
                file.write(f"{cfg.x} {cfg.seed}\\n")
            if cfg.hold:
                mark("holding")
                await_mark("go")
            if cfg.crash and not attempt():
                ready()
                await_mark(f"ready-{int(os.environ['WORLD_SIZE']) - 1}-0")
                time.sleep(1.1)  # The clock must show another second at the restart.
                os.kill(os.getpid(), signal.SIGKILL)
            assert cfg.x < 100, "too much"
            return (cfg.x - 3) ** 2

        main()
    """)


def visits(work, pattern="**"):
    files = (each for each in work.path.glob(f"{pattern}/visits") if each.resolve() == each)
    return sorted(file.read_text().splitlines() for file in files)


def test_a_sweep_is_one_array_and_each_job_keeps_one_folder(work, anywhere):
    keys = ["hydra.launcher.timeout_min=5", "hydra.launcher.max_restarts=2"]
    first = anywhere.python(*RESIL, "x=1,2", "crash=true", *keys).expect(0)
    assert first.count("(submitted)") == 2
    assert visits(work, "multirun/*/*/[01]") == [["1 0"] * 2, ["2 0"] * 2]
    assert len({row["job"].partition("_")[0] for row in anywhere.status()}) == 1
    second = anywhere.python(*RESIL, "crash=true", "x=100,2", "hydra.launcher.max_restarts=1")
    assert second.expect(1).count("(submitted)") == 1
    assert "raised AssertionError at train.py:16 in main: too much" in second.output
    assert [len(each) for each in visits(work)] == [2, 2, 2]
    assert (max(work.path.glob("multirun/*/*")) / "1/visits").read_text() == "2 0\n" * 2
    work.write("conf/config.yaml", (work / "conf/config.yaml").read_text() + "\nnew: 1")
    refusal = anywhere.python(*RESIL, "x=1", "crash=true").expect(1)
    assert "resil: conf/config.yaml is not what it was" in refusal
    assert "Traceback" not in refusal


def test_not_waiting_and_ctrl_c_leave_the_jobs_running(work, local):
    local.python(*RESIL, "hold=true", "hydra.launcher.wait=false").expect(0)
    local.await_mark("holding")
    waiting = local.python(*RESIL, "hold=true")
    waiting.await_output("] RUNNING")
    waiting.signal(signal.SIGINT)
    assert "Traceback" not in waiting.expect(130)
    work.write("go", "")
    wait_until(lambda: local.only()["state"] == "COMPLETED", "the end", local.log)


def test_a_packages_config_can_set_the_launchers_keys_and_refer_to_them(work, local):
    work.write("src/pkg/__init__.py", "")
    work.write(
        "src/pkg/__main__.py", (work / "train.py").read_text().replace('"conf"', '"hparams"')
    )
    config = "defaults: [base, _self_]\nseed: ${hydra:launcher.max_restarts}\n"
    config += "hydra: {launcher: {timeout_min: 9}}"
    work.write("src/pkg/hparams/__init__.py", "")
    work.write("src/pkg/hparams/config.yaml", config)
    base = (work / "conf/config.yaml").rename(work / "src/pkg/hparams/base.yaml")
    local.env["PYTHONPATH"] = f"{work / 'src'}:{work.path}"
    command = ["-m", "pkg", *RESIL[1:], "hydra.launcher.max_restarts=7"]
    local.python(*command).expect(0)
    assert visits(work) == [["0 7"]]
    base.write_text(base.read_text() + "\nnew: 1")
    assert "or hydra.launcher.accept_changes=true" in local.python(*command).expect(1)


@pytest.mark.thorough
def test_optunas_sweeper_gets_the_results(work, local):
    pytest.importorskip("optuna", reason="the session `versions` does not install the sweeper")
    work.write(
        "conf/search.yaml",
        """
        defaults:
          - config
          - _self_
          - override hydra/sweeper: optuna
          - override hydra/launcher: resil
        hydra:
          mode: MULTIRUN
          sweeper: {n_trials: 4, n_jobs: 2, sampler: {seed: 0}, params: {x: "range(0, 9)"}}
        """,
    )
    local.python("train.py", "-cn", "search").expect(0)
    best = min((int(lines[0].split()[0]) - 3) ** 2 for lines in visits(work))
    (result,) = work.path.glob("multirun/*/*/optimization_results.yaml")
    assert f"best_value: {best}.0" in result.read_text()


def test_jobs_that_start_in_one_second_do_not_share_a_folder(work, anywhere):
    daily = "hydra.run.dir=outputs/${now:%Y}"
    anywhere.submit("--sweep=seed=1,2,3", "--array-parallelism=3", "--wait", "train.py", daily)
    assert visits(work) == [["0 1"], ["0 2"], ["0 3"]]


def test_all_ranks_and_restarts_of_a_launch_have_one_folder(work):
    work.launch("--nproc-per-node=2", "--max-restarts=1", "train.py", "crash=true").expect(0)
    assert visits(work, "outputs/*/*") == [["0 0"] * 4]
    for _ in range(2):
        work.launch("train.py", "hydra.run.dir=mine").expect(0)
    assert visits(work, "mine*") == [["0 0"] * 2]


@pytest.mark.thorough
def test_an_auto_resumed_run_keeps_its_folder_until_it_has_finished(work):
    command = [BIN / "resil", "launch", "--auto-resume", "--grace=1s", "train.py", "hold=true"]
    job = work.start(*command)
    job.await_mark("holding")
    job.signal(signal.SIGTERM)
    job.expect(75)
    work.write("go", "")
    for _ in range(2):
        work.start(*command).expect(0)
    assert visits(work) == [["0 0"], ["0 0"] * 2]


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        (
            {"nodes": 2, "tasks_per_node": 4, "gpus_per_node": 4, "cpus_per_task": 10},
            {"gpus": 8, "cpus_per_task": 40, "launch_options": ["--nproc-per-node=4"]},
        ),
        ({"gres": "gpu:a100:2"}, {"gpus": "a100:2", "launch_options": ["--nproc-per-node=1"]}),
        ({"gres": "gpu:2", "mem_per_gpu": "4000"}, {"gpus": 2, "mem_per_gpu": "4000M"}),
        ({"timeout_min": 60, "signal_delay_s": 90, "mem_gb": 8}, {"minutes": 60, "lead_s": 90}),
        (
            {"mem_per_cpu": "2G", "additional_parameters": {"mail_type": "END"}},
            {"extra": {"mail-type": "END", "mem-per-cpu": "2G"}},
        ),
    ],
    ids=json.dumps,
)
def test_submitits_keys_mean_the_same(keys, fields):
    config = config_from(vars(ResilConf(**keys)))
    assert {name: getattr(config, name) for name in fields} == fields
