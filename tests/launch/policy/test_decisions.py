"""The pure functions: verdicts, restarts, masking, and the out-of-memory count."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resil.core.masking import mask_environment, mask_message, mask_text
from resil.core.system.memory import oom_kill_count
from resil.launch import ContainerStatus, LaunchOptions
from resil.launch._policy.recovery import (
    FailureHistory,
    GiveUp,
    LeaveNode,
    Restart,
    RollBack,
    count,
    decide,
)
from resil.launch._policy.root_cause import summarize
from resil.launch._policy.verdict import StopRequest, judge, node_fault
from resil.launch._spec.status import Raised

NOTICE = StopRequest(signal.SIGTERM, "", at=1)
CTRL_C = StopRequest(signal.SIGINT, "", at=1)


def rank(returncode, message=None, at=2, **fields):
    raised = Raised(at=at, type="RuntimeError", message=message) if message else None
    return ContainerStatus(
        name="rank-0", returncode=returncode, ended_at=at, raised=raised, **fields
    )


def victim(at=2):
    return rank(1, "[gloo/transport/tcp/pair.cc:547] Connection closed by peer", at)


@pytest.mark.parametrize(
    ("ranks", "request_", "status"),
    [
        ([rank(0), rank(0)], None, 0),
        ([rank(0), rank(0)], NOTICE, 75),
        ([rank(0, agreed_stop=True, left_handler=True)], None, 75),
        ([rank(0, left_handler=True), rank(0, left_handler=True)], NOTICE, 0),
        ([rank(0, left_handler=True), rank(0)], NOTICE, 75),
        ([rank(75), rank(0)], None, 75),
        ([rank(-15), victim()], NOTICE, 75),
        ([rank(-15), victim()], None, 143),
        ([rank(0), rank(1, "disk full")], NOTICE, 1),
        ([rank(1, "upload failed: Connection reset by peer")], NOTICE, 1),
        ([rank(-2, "interrupted"), victim()], CTRL_C, 130),
        ([rank(3, at=0), rank(-2)], CTRL_C, 3),
    ],
)
def test_exit_status(ranks, request_, status):
    assert judge(ranks, request_).exit_status == status


@given(st.permutations(range(4)), st.sampled_from([(-9, None), (-11, None), (1, "bad batch")]))
def test_victims_are_never_blamed_whatever_the_order(times, fault):
    culprit = rank(*fault, at=times[0])
    assert judge([*(victim(at) for at in times[1:]), culprit], None).cause is culprit


def decide_after(verdicts, options):
    history = FailureHistory()
    for verdict in verdicts:
        history = count(history, verdict, options)
    return decide(verdicts[-1], history, options)


def test_restarts_are_renewed_only_by_getting_further():
    def gives_up(*attempts):
        verdicts = [judge([rank(-11, **attempt)], None) for attempt in attempts]
        options = LaunchOptions(max_restarts=2, renew_restarts=True)
        return isinstance(decide_after(verdicts, options), GiveUp)

    assert not gives_up(*({"restored_step": 10 * n, "steps": 11} for n in range(9)))
    assert not gives_up(*[{"steps": 5, "saved_more": True}] * 9)
    assert not gives_up(*({"steps": 900 - n, "ran_s": 3600} for n in range(9)))
    assert gives_up(*[{"steps": 100}] * 3)
    assert gives_up(*[{"steps": 100, "ran_s": 3600}] * 3)


def test_pauses_begin_after_two_fruitless_attempts_and_are_bounded():
    options = LaunchOptions(max_restarts=10**6)
    crash, progress = judge([rank(-11)], None), judge([rank(-11, steps=1)], None)
    pauses = [
        decide_after([progress] + [crash] * n, options).delay_s for n in (0, 1, 2, 3, 4, 5000)
    ]
    assert pauses == [0, 0, 1, 2, 4, 30]
    assert decide_after([crash] * 9 + [progress], options).delay_s == 0


def test_only_the_same_exception_with_no_progress_between_gives_up():
    def gives_up(*attempts):
        verdicts = [judge([rank(1, message, steps=steps)], None) for message, steps in attempts]
        return isinstance(decide_after(verdicts, LaunchOptions(max_restarts=9)), GiveUp)

    assert gives_up(("at 0x1f", 7), ("at 0x2e", 0), ("at 0x3d", 0))
    assert not gives_up(("a", 0), ("a", 1), ("a", 0))
    assert not gives_up(("a", 0), ("b", 0), ("a", 0))


def test_snapshots_are_given_up_when_one_exception_comes_twice_after_one_step():
    def recovery(*attempts):
        verdicts = [judge([rank(1, m, steps=1, snapshot_step=at)], None) for m, at in attempts]
        return decide_after(verdicts, LaunchOptions(max_restarts=9))

    back = RollBack(0, past_snapshots=True, past_checkpoint=False)
    assert [recovery(*[("a", 7)] * n) for n in (1, 2, 3, 4)] == [Restart(0), back] * 2
    assert recovery(("a", 7), ("a", 8)) == recovery(("a", 7), ("b", 7)) == Restart(0)
    assert recovery(("a", None), ("a", None)) == Restart(0)


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (judge([rank(-11)], None), RollBack(0, past_snapshots=False, past_checkpoint=True)),
        (judge([rank(-11, steps=1)], None), Restart(0)),
        (judge([rank(-11, steps_are_hidden=True)], None), Restart(0)),
        (node_fault("lost node", "it froze"), Restart(0)),
        (node_fault("health check", "no GPU"), LeaveNode("")),
        (judge([rank(3)], None), GiveUp("3 is one of --fatal-exit-codes")),
    ],
)
def test_each_kind_of_recovery(verdict, expected):
    options = LaunchOptions(max_restarts=1, fatal_exit_codes=[3], resume_args=["x"], resume_if="*")
    assert decide_after([verdict], options) == expected


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")],
)
def test_out_of_memory_count(tmp_path, membership, file):
    assert oom_kill_count(tmp_path) is None
    for path, text in {
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{file}": "oom_kill_disable 0\noom_kill 3\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert oom_kill_count(tmp_path) == 3
    assert "ran out of host memory" in summarize(judge([rank(-9, oom_kills=1)], None))


def test_a_workers_message_keeps_all_but_real_secrets(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    message = "pad_token=0 key=lr: hunter2 refused at https://host/x?X-Amz-Signature=ab&v=1"
    assert mask_message(message) == message.replace("hunter2", "***").replace("=ab", "=***")


def test_secrets_are_masked_and_their_look_alikes_are_not():
    secret = ["AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "GITHUB_TOKEN", "DB_PASS", "MYSQL_PWD"]
    plain = ["PWD", "OLDPWD", "PATH", "TOKENIZERS_PARALLELISM", "MAX_TOKENS", "KEYBOARD"]
    masked = mask_environment(dict.fromkeys(secret + plain, "value"))
    assert [name for name in secret + plain if masked[name] == "***"] == secret
    assert mask_text("get https://a:b@c/d?token=e&f=1") == "get https://***@c/d?token=***&f=1"
    assert mask_text('{"password": "a b"} --auth Bearer xyz') == '{"password": ***} --auth ***'
    for message in ("KeyError: 'lr'", "Missing key(s): a", "unknown key: lr", "bad token: 7"):
        assert mask_text(message) == message
