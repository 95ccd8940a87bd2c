"""A private, real Slurm: `slurm-sandbox`, and a user at its terminal."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from cluster import WORKER
from harness import BIN, DEADLINE_S, is_alive, wait_until

SCRIPT = Path(__file__).with_name("slurm-sandbox")


class Sandbox:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": f"{folder}/run/slurm.conf"}

    def up(self):
        env = os.environ | {"SLURM_SANDBOX_PORT": str(20000 + 10 * WORKER)}
        failed = subprocess.call([SCRIPT, "up", self.folder], env=env, timeout=DEADLINE_S)
        assert not failed, [log.read_text()[-1000:] for log in Path(self.folder).glob("log/*")]

    def run(self, *command):
        return subprocess.run(
            command,
            env=os.environ | self.env,
            check=True,
            capture_output=True,
            text=True,
            timeout=DEADLINE_S,
        ).stdout.strip()

    def live_jobs(self):
        """Ids, with an array as one."""
        return sorted(set(self.run("squeue", "--noheader", "--format=%F").split()))

    def cancel_all(self):
        if jobs := self.live_jobs():
            self.run("scancel", *jobs)
        wait_until(lambda: not self.live_jobs(), "the queue to empty")

    def state(self, job_id):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")

    def preempt(self, *options):
        wanted = ["--partition=high", "--nodes=4", "--exclusive", "--output=/dev/null"]
        self.run("sbatch", *wanted, *options, "--wrap=true")

    @contextmanager
    def with_settings(self, old, new):
        """Have the controller start again with this change in slurm.conf, and then without."""
        file = Path(self.folder, "etc/slurm.conf")
        usual = file.read_text()
        assert old in usual
        try:
            self._start_again(file, usual.replace(old, new))
            yield
        finally:
            self.cancel_all()
            self._start_again(file, usual)

    def _start_again(self, file, text):
        pid = int(Path(self.folder, "run/slurmctld.pid").read_text())
        self.signal_daemon("slurmctld", signal.SIGTERM)
        wait_until(lambda: not is_alive(pid), "the controller to end")
        file.write_text(text)
        self.up()

    def signal_daemon(self, name, signum=signal.SIGKILL):
        os.kill(int(Path(self.folder, "run", f"{name}.pid").read_text()), signum)


@contextmanager
def sandbox():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        os.chmod(folder, 0o755)
        try:
            (cluster := Sandbox(folder)).up()
            yield cluster
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True, timeout=DEADLINE_S)


class User:
    def __init__(self, work, env):
        self.work, self.env = work, dict(env)

    def resil(self, *args, env=None, **kwargs):
        return self.work.start(BIN / "resil", *args, env=self.env | (env or {}), **kwargs)

    def submit(self, *args, status=0, **kwargs):
        return self.resil("submit", *args, **kwargs).expect(status)

    def status(self, *args):
        output = self.resil("status", "--json", *args).expect(0)
        return json.loads(output.splitlines()[-1])["experiments"]

    def submitted(self, *args):
        (line,) = (each for each in self.submit("--json", *args).splitlines() if each[0] == "{")
        return json.loads(line)["experiments"]

    def python(self, *args, **kwargs):
        return self.work.python(*args, env=self.env, **kwargs)

    def only(self):
        (experiment,) = self.status()
        return experiment

    def log(self):
        return "".join(log.read_text() for log in self.work.path.glob(".resil/*/*/job.log"))

    def await_mark(self, name):
        wait_until((self.work / name).exists, name, self.log)
        return (self.work / name).read_text()

    def wrap(self, command, text):
        """To inject a failure. `$REAL` is the command itself."""
        wrapper = self.work.write(
            f"bin/{command}", f"#!/bin/bash\nREAL={shutil.which(command)}\n{text}"
        )
        wrapper.chmod(0o755)
        self.env["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
        return wrapper
