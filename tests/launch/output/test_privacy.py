"""Secrets are masked in what resil writes, and only its owner can read that."""

import pytest

from harness import BIN, UNSHARE
from resil.core.masking import mask_command, mask_message

URLS = {
    "https://hooks.slack.com/services/T0/B0/hunter": "https://hooks.slack.com/***",
    "https://discord.com/api/webhooks/1/hunter": "https://discord.com/api/webhooks/***",
    "https://a.webhook.office.com/webhookb2/hunter@1/x": "https://a.webhook.office.com/***",
    "https://api.telegram.org/bot1:hunter/send": "https://api.telegram.org/***",
    "https://a.blob.net/c?sv=1&sig=hunter%3D&se=2": "https://a.blob.net/c?sv=1&sig=***&se=2",
    "https://a.net/api?code=hunter": "https://a.net/api?code=***",
    "postgresql://me:hun/ter@db/runs": "postgresql://***@db/runs",
    "https://hunter@example.com/a": "https://***@example.com/a",
    "slack://hunter/b/c": "slack://***",
    "s3://a/b,slack://hunter": "s3://a/b,slack://***",
    "tgram://1:hunter/2": "tgram://***",
}
PLAIN = ["s3://bucket/run-7", "abfs://data@account/run", "tcp://host:80/a@b", "https://a.org/?v=1"]


def test_credentials_in_urls_are_masked_and_the_rest_is_kept():
    for url, masked in (URLS | dict(zip(PLAIN, PLAIN, strict=True))).items():
        assert mask_message(f"cannot reach '{url}' now") == f"cannot reach '{masked}' now"
        assert mask_command([f"--to={url}"]).strip("'") == f"--to={masked}"


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "public folder"])
def test_no_url_reaches_a_file_or_the_console_and_the_files_are_private(work, exists):
    work.script("""
        from resil.core import log_metrics
        mark("umask", os.umask(0))
        log_metrics(1, loss=1)
        sys.exit(1)
    """)
    if exists:
        (work / "run").mkdir()
    output = work.launch("--auto-resume", "--max-restarts=0", "train.py", *URLS, umask=0o22).expect(
        1
    )
    for words in (["--html=run/page.html"], ["--json"]):
        output += work.start(BIN / "resil", "report", "run", *words, umask=0o22).expect(0)
    output += work.launch("--auto-resume", "--checkpoint-dir=ftp://hunter@a/[", "train.py").expect(
        2
    )

    files = [file for top in ("run", ".resil/resume") for file in (work / top).rglob("*.*")]
    assert "hunter" not in output + "".join(file.read_text() for file in files if file.is_file())
    assert (work / "umask").read_text() == str(0o22)
    public = [
        file.name
        for file in files
        if file.stat().st_mode & 0o044
        and all(up.stat().st_mode & 0o011 for up in file.parents if work.path in up.parents)
    ]
    assert set(public) <= {"run.json", ".gitignore"}


def test_a_folder_that_is_shared_on_purpose_stays_so(work):
    work.script("pass")
    (work / "team").mkdir()
    (work / "team").chmod(0o2770)
    work.start(BIN / "resil", "launch", "--run-dir=team/a/b", "train.py", umask=0o22).expect(0)
    assert all(path.stat().st_mode & 0o040 for path in (work / "team").rglob("*.log"))
    assert (work / "team/a/b").stat().st_mode & 0o077 == 0o050


@pytest.mark.thorough
def test_one_node_listens_on_loopback_and_keeps_its_checkpoints_private(work, namespaces):
    work.script("""
        import psutil, torch
        from resil.checkpoint import Checkpointer
        from resil.signals import DistributedSignalHandler
        def listening():
            sockets = psutil.Process().net_connections()
            return {tuple(each.laddr) for each in sockets if each.status == "LISTEN"}
        torch.distributed.init_process_group("gloo")
        the_scripts_own = listening()
        assert {host for host, _ in the_scripts_own} == {"10.9.0.1"}
        with Checkpointer("saves", {"a": torch.ones(1)}) as saves, DistributedSignalHandler():
            saves.save(1)
            assert {host for host, _ in listening() - the_scripts_own} == {"127.0.0.1"}
    """)
    (work / "saves").mkdir()
    on_a_lan = 'ip link set lo up; ip address add 10.9.0.1 dev lo; hostname 10.9.0.1; exec "$@"'
    launch = BIN / "resil", "launch", "--nproc-per-node=2", "train.py"
    work.start(*UNSHARE, "--net", "--uts", "sh", "-c", on_a_lan, "-", *launch).expect(0)
    assert not (work / "saves/step-000001").stat().st_mode & 0o077
