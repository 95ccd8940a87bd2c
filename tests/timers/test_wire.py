"""Requests on the pipe."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resil.timers import FileTimerRequest
from resil.timers._request import LONGEST_LINE, Parser

requests = st.builds(
    FileTimerRequest,
    st.integers(-5, 2**22),
    st.text(max_size=30),
    st.floats(allow_nan=False, allow_infinity=False) | st.integers(-1, 10**10),
    st.integers(-1, 64),
)
garbage = st.binary(max_size=40) | st.sampled_from([b"x" * 9000, b"[" * 3000, b'{"version": 1, "p'])


@given(requests)
def test_a_request_is_what_json_would_write(request):
    assert request.to_json() == json.dumps(
        {
            "version": 1,
            "pid": request.worker_pid,
            "scope_id": request.scope_id,
            "expiration_time": request.expiration_time,
            "signal": request.signal,
        }
    )


@given(st.lists(requests | garbage, max_size=12), st.integers(1, 5000))
def test_every_request_survives_any_garbage_and_any_cuts(parts, chunk):
    stream = b"".join(p if isinstance(p, bytes) else f"{p.to_json()}\n".encode() for p in parts)
    parser, chunk = Parser(), max(chunk, len(stream) // 200)
    parsed = [
        r for at in range(0, len(stream), chunk) for r in parser.feed(stream[at : at + chunk])
    ]
    assert parsed == [part for part in parts if not isinstance(part, bytes)]


@pytest.mark.parametrize(
    "change",
    [
        {"pid": "7"},
        {"pid": True},
        {"pid": 7.0},
        {"scope_id": 3},
        {"expiration_time": float("nan")},
        {"expiration_time": float("inf")},
        {"expiration_time": 10**400},
        {"expiration_time": None},
        {"signal": 999},
        {"version": 2},
        {"scope_id": "x" * LONGEST_LINE},
    ],
)
def test_a_wrong_field_is_a_bad_line(change):
    parser, good = Parser(), json.loads(FileTimerRequest(7, "a", 1.0, 9).to_json())
    assert parser.feed(f"{json.dumps(good | change)}\n[]\nnull\n".encode()) == []
    assert parser.bad_lines == 3


def test_an_endless_line_takes_no_memory():
    parser = Parser()
    for _ in range(100):
        parser.feed(b"x" * 10**5)
    assert len(parser._pending) <= LONGEST_LINE


@pytest.mark.cold
def test_torch_takes_our_client_and_request_for_its_own(work):
    work.script("""
        import copy, dataclasses, pickle
        from resil.timers import FileTimerClient, FileTimerRequest
        client, ours = FileTimerClient("pipe"), FileTimerRequest(7, "scope", 1.0, 9)
        assert "torch" not in sys.modules
        from torch.distributed.elastic.timer import LocalTimerServer, TimerClient, TimerRequest
        assert isinstance(client, TimerClient) and isinstance(ours, TimerRequest)
        assert TimerRequest(7, "scope", 1.0) == ours
        assert ours == pickle.loads(pickle.dumps(ours))
        assert ours == copy.copy(ours) == dataclasses.replace(ours)
        server = LocalTimerServer(None)
        server.register_timers([ours])
        assert server.get_expired_timers(2.0) == {7: [ours]}
    """)
    work.python("train.py").expect(0)
