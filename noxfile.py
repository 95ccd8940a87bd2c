"""The project's tasks. `python3 noxfile.py` runs the usual checks, and `-l` lists all sessions.

It needs only Python. Its tools go into `.venv/`, and are installed again only when
`pyproject.toml` or the lists below change.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
GPU_SESSION = ROOT / "tests" / "gpu" / "run.py"
# The tests spend about half their time waiting for deadlines, so two share each core.
TEST_PROCESSES = str(min(2 * len(os.sched_getaffinity(0)), 16))
# A few tests take far longer than the rest, so an idle process takes over what waits behind one.
STEAL_WORK = "--dist=worksteal"

PRODUCT = ["torch==2.13.0", "--editable", "."]
TORCHDATA = "torchdata>=0.11,<0.12"  # resil supports its loader, but does not need it.
TOOLS = [
    "--editable",
    ".[etcd,hydra,lightning,notify,s3,transformers]",
    "coverage",
    "datasets",
    "fusepy",
    "h5py",
    "hatchling",
    "hydra-core~=1.3.2",  # The sweeper's own requirement would let pip choose a pre-release.
    "omegaconf~=2.3.0",
    "hydra-optuna-sweeper",
    "hypothesis",
    "import-linter~=2.18",
    "jsonargparse[signatures]<5",  # LightningCLI does not work with 5.
    "kubeflow-trainer-api",
    "kubernetes-validate",
    "matplotlib",
    "mkdocs>=1.6,<2",
    "mkdocstrings>=1.0,<2",
    "mkdocstrings-python>=2.0,<3",
    "mypy~=2.5.0",
    "peft",
    "pillow",
    "psutil",
    "pytest",
    "pytest-xdist",
    "ruff~=0.17.8",
    TORCHDATA,
    "trl",
    "types-tqdm",
]


# Each is a Python, and uv's way to choose among the versions that pyproject.toml allows.
VERSIONS = {"oldest": ("3.10", "lowest-direct"), "newest": ("3.14", "highest")}
CORE_OF_THE_SUITE = [
    "tests/cli",
    "tests/core",
    "tests/checkpoint/memory",
    "tests/checkpoint/state/test_state.py",
    "tests/checkpoint/state/test_data.py",
    "tests/checkpoint/test_ranks.py",
    "tests/hydra",
    "tests/launch/monitoring/test_collectives.py",
    "tests/launch/process/test_standby.py",
    "tests/launch/warm",
    "tests/resume",
    "tests/integrations/lightning",
    "tests/signals/test_handler.py",
    "tests/signals/test_scenarios.py",
    "tests/integrations/transformers",
]


def install(name, requirements):
    stamp = VENV / f"{name}.installed"
    project = (ROOT / "pyproject.toml").read_text() if "--editable" in requirements else ""
    wanted = repr(requirements) + project
    digest = hashlib.sha256(wanted.encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing the {name} into {VENV}", flush=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, *requirements], cwd=ROOT):
        sys.exit(f"pip could not install the {name}: see its message above.")
    stamp.write_text(digest)


def run_nox_from_venv():
    if sys.version_info < (3, 10):  # noqa: UP036 - this file is run by whatever Python is at hand
        sys.exit("resil needs Python 3.10 or newer.")
    if not (VENV / "bin" / "pip").exists() and subprocess.call(
        [sys.executable, "-m", "venv", VENV]
    ):
        sys.exit(f"Could not create {VENV}: see the message above.")
    install("runner", ["nox"])
    os.execv(PYTHON, [PYTHON, "-m", "nox", "--noxfile", ROOT / "noxfile.py", *sys.argv[1:]])


if __name__ == "__main__":
    if sys.argv[1:3] == ["-s", "gpu"]:  # A machine with a GPU may have no network to install from.
        arguments = [word for word in sys.argv[3:] if word != "--"]
        sys.exit(subprocess.call([sys.executable, GPU_SESSION, *arguments]))
    run_nox_from_venv()

import nox  # noqa: E402 - not there until the lines above have run

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.default_venv_backend = "none"


def prepare(session, tools=True):
    if not PYTHON.exists():
        session.error("Run this as `python3 noxfile.py`, which sets up .venv.")
    install("product", PRODUCT)
    if tools:
        install("tools", [*PRODUCT, *TOOLS])
    session.env["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # or each launcher would compile resil anew


def loopback_only():
    """A command prefix that leaves only the loopback network, where the system allows that.

    torch's store asks DNS about each connection, and a slow answer stalls it for seconds.
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    # With 127.0.0.1 alone, glibc takes IPv4 for absent, and Slurm can resolve nothing.
    set_up = 'ip link set lo up && ip address add 127.0.0.2 dev lo && exec "$@"'
    prefix = ["unshare", "--net", *as_root, "sh", "-c", set_up, "-"]
    if shutil.which("unshare") and not subprocess.call(
        [*prefix, "true"], stderr=subprocess.DEVNULL
    ):
        return prefix
    return []


@nox.session
def lint(session):
    """Check style and the packages' layering."""
    prepare(session)
    session.run(PYTHON, "-m", "ruff", "check", ".")
    session.run(PYTHON, "-m", "ruff", "format", "--check", ".")
    session.run(VENV / "bin" / "lint-imports")


@nox.session
def types(session):
    """Check the source with mypy."""
    prepare(session)
    session.run(PYTHON, "-m", "mypy", "--strict")


@nox.session
def docs(session):
    """Build the manual into out/site. A broken link or reference is an error."""
    prepare(session)
    session.run(PYTHON, "-m", "mkdocs", "build", "--strict")


@nox.session
def tests(session):
    """Run the tests. Arguments after `--` go to pytest."""
    prepare(session)
    chosen = ["-n", TEST_PROCESSES, STEAL_WORK, *session.posargs]
    session.run(*loopback_only(), PYTHON, "-m", "pytest", *chosen)


@nox.session
def thorough(session):
    """Run the costly variations that `tests` leaves out. CI runs them too."""
    prepare(session)
    chosen = ["-n", TEST_PROCESSES, STEAL_WORK, "-m", "thorough and not system", *session.posargs]
    session.run(*loopback_only(), PYTHON, "-m", "pytest", *chosen)


@nox.session
def soak(session):
    """Resume 5,000 generated scripts, where `thorough` has 200. It takes most of an hour."""
    prepare(session)
    chosen = ["-n", TEST_PROCESSES, "-m", "thorough", "tests/resume/generated", *session.posargs]
    session.run(*loopback_only(), PYTHON, "-m", "pytest", *chosen, env={"SCRIPT_SEEDS": "0:5000"})


@nox.session
def system(session):
    """Run the tests that need root: etcd, network partitions, Slurm and S3. It installs those."""
    prepare(session)
    install_servers(session)
    # They mostly wait, for heartbeats and for the scheduler.
    chosen = ["-n", "4", STEAL_WORK, "-m", "system", *session.posargs]
    session.run(*loopback_only(), PYTHON, "-m", "pytest", *chosen)


@nox.session(venv_backend="micromamba|mamba|conda", reuse_venv=True)
@nox.parametrize(
    ("python", "resolution"), [nox.param(*each, id=name) for name, each in VERSIONS.items()]
)
def versions(session, resolution):
    """Run the core of the tests on the oldest and newest versions, with conda-forge's Python."""
    session.install("uv")
    install = ["uv", "pip", "install", "-q", "--system-certs", f"--python={session.bin}/python"]
    product = ["--editable", ".[etcd,hydra,lightning,transformers]"]
    session.run(*install, f"--resolution={resolution}", "--upgrade", *product)
    tools = ["hypothesis", "pandas", "pillow", "psutil", "pytest", "pytest-xdist", TORCHDATA]
    session.run(*install, *tools)
    if resolution == "highest":  # Hydra 1.3 cannot even parse its arguments on Python 3.14.
        session.run(*install, "hydra-core>=1.4.0.dev0")
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    pytest = [f"{session.bin}/python", "-m", "pytest", "-n", TEST_PROCESSES]
    pytest += ["-m", "not system"]
    session.run(*loopback_only(), *pytest, *(session.posargs or CORE_OF_THE_SUITE), external=True)


@nox.session
def gpu(session):
    """Run the tests and the benchmark for a GPU, with the machine's own torch and no network."""
    session.error("Run this session on its own: python3 noxfile.py -s gpu")


@nox.session(venv_backend="venv", reuse_venv=True)
@nox.parametrize("version", ["2.6.2", "3.*"], ids=["2", "3"])
def paddle(session, version):
    """Train with the CPU build of PaddlePaddle, whose workers get a Python of their own."""
    is_old = version.startswith("2")
    session.install(f"paddlepaddle=={version}", "setuptools", *["numpy<2", "protobuf<5"] * is_old)
    prepare(session)
    chosen = [] if is_old else ["-k", "not servers"]  # Its wheels no longer have the servers.
    pytest = [PYTHON, "-m", "pytest", "-m", "paddle", "tests/launch/controllers", *chosen]
    env = {"PADDLE_PYTHON": f"{session.bin}/python"}
    session.run(*loopback_only(), *pytest, env=env, external=True)


@nox.session
def clouds(session):
    """Use gcsfs and adlfs against emulators of their clouds. Azure's needs npm."""
    prepare(session)
    folder = ROOT / ".nox" / "clouds"  # Some other tests rely on their absence.
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--upgrade", f"--target={folder}"]
    session.run(*pip, "gcsfs", "adlfs", "gcp-storage-emulator")
    session.run("npm", "install", "--silent", f"--prefix={folder}", "azurite@3", external=True)
    env = {"PYTHONPATH": str(folder), "AZURITE": f"{folder}/node_modules/.bin/azurite-blob"}
    session.run(*loopback_only(), PYTHON, "-m", "pytest", "-m", "clouds", "tests/stores", env=env)


@nox.session
def newer_slurm(session):
    """Run the tests of `system` that use Slurm on its version 24.11. It needs root."""
    prepare(session)
    install_servers(session)
    pytest = [PYTHON, "-m", "pytest", "-n", "4", STEAL_WORK, "-m", "system"]
    chosen = session.posargs or ["tests/slurm", "tests/doctor", "tests/hydra"]
    session.run("tests/newer-slurm", *pytest, *chosen, external=True)


def install_servers(session):
    if os.geteuid() != 0:
        session.error("This session needs root. Without -s, the sessions that run need none.")
    session.run("tests/install-servers", external=True)


@nox.session
def demo(session):
    """Train a small GPT, kill a rank, and watch training carry on."""
    prepare(session, tools=False)
    session.run(*loopback_only(), PYTHON, "docs/examples/demo.py")


@nox.session
def bench(session):
    """Measure resil beside its peers. Name suites after `--` to run only those."""
    prepare(session)
    if not session.posargs or {"nodes", "slurm", "stores"} & set(session.posargs):
        install_servers(session)
    if not session.posargs or "cost" in session.posargs:
        # A peer gets a folder of its own, so that no test can come to depend on it.
        folder = session.env["RAVEX_FOLDER"] = str(ROOT / ".nox" / "ravex")
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--upgrade", f"--target={folder}"]
        session.run(*pip, "ravex[moonclip]==0.10.1")
    session.run(*loopback_only(), PYTHON, "tests/benchmarks/run.py", *session.posargs)
