"""A rendezvous store on etcd v3, through its JSON gateway.

Heartbeats are leases, which unlike writes add nothing to etcd's history. Every key has a lease, so
a job leaves nothing behind.
"""

import base64
import hashlib
import json
import math
import os
import ssl
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import urllib3

from resil.core import UsageError
from resil.launch._rendezvous.store import StoreError, StoreGoneError
from resil.launch._spec.options import RendezvousOptions

USER_VARIABLE, PASSWORD_VARIABLE = "RESIL_ETCD_USER", "RESIL_ETCD_PASSWORD"

_CALL_TIMEOUT_S = 1.5  # A heartbeat must be able to try a second server within the lease.
_LOGIN_TIMEOUT_S = 10.0  # bcrypt is slow by design.
_WATCH_TIMEOUT_S = 10.0
_JOB_LEASE_S = 600
# These are gRPC's status codes.
_INVALID, _NOT_FOUND, _DENIED, _PRECONDITION, _UNAUTHENTICATED = 3, 5, 7, 9, 16
_FROM_ANY_SERVER = (_INVALID, _NOT_FOUND, _DENIED, _PRECONDITION, _UNAUTHENTICATED)

Json = dict[str, Any]


class _Refusal(StoreError):
    def __init__(self, code: object, message: str) -> None:
        super().__init__(message)
        self.code = code


class EtcdBackend:
    is_hosted_here = False

    def __init__(self, rendezvous: RendezvousOptions, job_id: str) -> None:
        self.rendezvous = rendezvous
        self.prefix = f"{rendezvous.etcd_prefix.rstrip('/')}/{quote(job_id, safe='')}/"
        self.tls = _tls_context(rendezvous) if rendezvous.protocol == "https" else None
        self.token: str | None = None
        self.server = 0  # This is the index of the server that answered last.

    def connect(self) -> "EtcdStore":
        return EtcdStore(self)

    def close(self) -> None:
        pass

    def move_on_from(self, server: int) -> None:
        self.server = (server + 1) % len(self.rendezvous.endpoints)


class EtcdStore:
    def __init__(self, backend: EtcdBackend) -> None:
        self._backend = backend
        self._pools = urllib3.PoolManager(ssl_context=backend.tls, retries=False)
        self._registered: str | None = None
        self._job_renewed_at = -math.inf
        self._collected_until = 0

    def clone(self) -> "EtcdStore":
        return EtcdStore(self._backend)

    def close(self) -> None:
        self._pools.clear()

    def publish(self, number: int, text: str) -> bool:
        key = self._decision_key(number)
        put = {"key": key, "value": _encoded(text), "lease": self._lease_id("")}
        is_new = {"key": key, "target": "CREATE", "result": "EQUAL", "create_revision": 0}
        answer = self._call("kv/txn", compare=[is_new], success=[{"request_put": put}])
        return bool(answer.get("succeeded"))

    def newest(self) -> int:
        newest: Json = {"sort_order": "DESCEND", "sort_target": "KEY", "limit": 1}
        names = self._names(self._folder("order") | newest)
        return int(names[0]) if names and names[0].isdecimal() else 0

    def read(self, number: int) -> str | None:
        found = self._wait_for({"key": self._decision_key(number)}, after=0)
        return _decoded(found[0].get("value", "")) if found else None

    def post(self, inbox: str, sender: str, text: str) -> None:
        key = self._key(f"inbox/{inbox}/{sender}")
        self._call("kv/put", key=key, value=_encoded(text), lease=self._lease_id(sender))

    def collect(self, inbox: str) -> list[str]:
        found = self._wait_for(self._folder(f"inbox/{inbox}"), after=self._collected_until)
        self._collected_until = max(
            [self._collected_until, *(int(e["mod_revision"]) for e in found)]
        )
        return [_decoded(pair.get("value", "")) for pair in found]

    def beat(self, node: str) -> None:
        if time.monotonic() - self._job_renewed_at > _JOB_LEASE_S / 10:
            self._grant("", _JOB_LEASE_S)
            self._job_renewed_at = time.monotonic()
        if self._registered != node:
            self._grant(node, math.ceil(self._backend.rendezvous.silence_s))
            self._call("kv/put", key=self._key(f"alive/{node}"), lease=self._lease_id(node))
            self._registered = node
        else:
            self._renew(node)

    def leave(self, node: str) -> None:
        self._call("lease/revoke", harmless=_NOT_FOUND, ID=self._lease_id(node))

    def silent(self, nodes: Collection[str]) -> list[str]:
        one = {"key": self._key(f"alive/{min(nodes)}")} if len(nodes) == 1 else None
        alive = self._names(one or self._folder("alive"))
        return list(set(nodes) - set(alive))

    def _key(self, name: str) -> str:
        return _encoded(self._backend.prefix + name)

    def _decision_key(self, number: int) -> str:
        return self._key(f"order/{number:012d}")

    def _folder(self, name: str) -> Json:
        return {"key": self._key(f"{name}/"), "range_end": self._key(f"{name}0")}  # "0" follows "/"

    def _names(self, keys: Json) -> list[str]:
        answer = self._call("kv/range", **keys, keys_only=True)
        return [_decoded(pair["key"]).rpartition("/")[2] for pair in answer.get("kvs", ())]

    def _lease_id(self, node: str) -> int:
        """We choose the ids, so that all nodes know the job's and a lost answer does no harm."""
        digest = hashlib.sha256((self._backend.prefix + node).encode()).digest()
        return int.from_bytes(digest[:8], "big") >> 1

    def _grant(self, node: str, seconds: int) -> None:
        if not self._call("lease/grant", _PRECONDITION, ID=self._lease_id(node), TTL=seconds):
            self._renew(node)  # The lease was there already.

    def _renew(self, node: str) -> None:
        answer = self._call("lease/keepalive", ID=self._lease_id(node))
        if int(answer.get("result", {}).get("TTL", 0)) <= 0:
            self._backend.move_on_from(self._backend.server)
            raise StoreError("it did not renew this node's lease")

    def _wait_for(self, keys: Json, after: int) -> list[Json]:
        answer = self._call("kv/range", **keys, min_mod_revision=after + 1)
        if found := answer.get("kvs"):
            return list(found)
        revision = int(answer["header"]["revision"]) + 1
        watch = {"create_request": {**keys, "start_revision": revision, "filters": ["NODELETE"]}}
        with self._request("watch", watch, _WATCH_TIMEOUT_S, streamed=True) as response:
            pending = b""
            for chunk in response.stream():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    result = json.loads(line).get("result", {"canceled": True})
                    if result.get("events") or result.get("canceled"):
                        return [event["kv"] for event in result.get("events", ())]
        return []

    def _call(self, method: str, harmless: int | None = None, **request: object) -> Json:
        """Try each server once. If one gives the `harmless` error code, the answer is empty."""
        for tries_left in reversed(range(len(self._backend.rendezvous.endpoints) + 1)):
            try:
                self._log_in()
                with self._request(method, request, _CALL_TIMEOUT_S) as response:
                    return dict(response.json())
            except StoreError as error:
                code = getattr(error, "code", None)
                if harmless is not None and code == harmless:
                    return {}
                if self._backend.token and (code == _UNAUTHENTICATED or "auth" in str(error)):
                    self._backend.token = None  # It has expired, or is another server's.
                elif code in (_INVALID, _DENIED, _UNAUTHENTICATED):
                    raise _refused(error) from None
                if not tries_left:
                    raise
        raise AssertionError("not reached")

    def _log_in(self) -> None:
        if not self._backend.token and (user := os.environ.get(USER_VARIABLE)):
            login = {"name": user, "password": os.environ.get(PASSWORD_VARIABLE, "")}
            with self._request("auth/authenticate", login, _LOGIN_TIMEOUT_S) as response:
                self._backend.token = response.json()["token"]

    @contextmanager
    def _request(
        self, method: str, request: Json, timeout_s: float, streamed: bool = False
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        backend, server, response = self._backend, self._backend.server, None
        endpoints = backend.rendezvous.endpoints
        try:
            response = self._pools.request(
                "POST",
                f"{backend.rendezvous.protocol}://{endpoints[server]}/v3/{method}",
                json=request,
                headers={"Authorization": backend.token} if backend.token else None,
                timeout=urllib3.Timeout(connect=_CALL_TIMEOUT_S, read=timeout_s),
                preload_content=not streamed,
            )
            if response.status != 200:
                refusal = _refusal(response)
                if getattr(refusal, "code", None) not in _FROM_ANY_SERVER:
                    backend.move_on_from(server)  # One that lags says "too many requests".
                raise refusal
            yield response
        except urllib3.exceptions.SSLError as error:
            if "CERTIFICATE" not in str(error).upper() and "WRONG_VERSION" not in str(error):
                raise StoreError(f"TLS failed: {error}") from None
            raise StoreGoneError(
                f"TLS failed ({error}); check protocol, ca_cert, ssl_cert and ssl_cert_key in "
                "--rdzv-conf"
            ) from None
        except (urllib3.exceptions.HTTPError, OSError, ValueError, KeyError) as error:
            if streamed and response and isinstance(error, urllib3.exceptions.ReadTimeoutError):
                return  # Nothing has happened for a while.
            backend.move_on_from(server)
            reason = getattr(error.__cause__, "strerror", None) or str(error).rpartition(": ")[2]
            raise StoreError(reason) from None
        finally:
            if streamed and response:
                response.close()


def _refusal(response: urllib3.BaseHTTPResponse) -> StoreError | StoreGoneError:
    try:
        answer = response.json()
        return _Refusal(answer.get("code"), str(answer.get("message") or answer["error"])[:200])
    except (ValueError, KeyError, AttributeError):
        said = response.data[:100].decode(errors="replace").strip()
    if said.startswith("CommonName"):
        return StoreGoneError(
            "with authentication on, its gateway refuses a certificate that has a CommonName; give "
            f"ssl_cert one that has none, and log in with {USER_VARIABLE} and {PASSWORD_VARIABLE}"
        )
    hint = "; is it etcd 3.4 or newer, with `enable-grpc-gateway: true` if it has a --config-file?"
    return StoreError(f"it answered {response.status} {said!r}{hint * (response.status == 404)}")


def _refused(error: StoreError) -> StoreGoneError:
    return StoreGoneError(f"{error}; check {USER_VARIABLE} and {PASSWORD_VARIABLE}")


def _tls_context(rendezvous: RendezvousOptions) -> ssl.SSLContext:
    key = "ca_cert"
    try:
        context = ssl.create_default_context(cafile=rendezvous.ca_cert)
        if rendezvous.ssl_cert:
            key = "ssl_cert or ssl_cert_key"
            context.load_cert_chain(rendezvous.ssl_cert, rendezvous.ssl_cert_key, password="")
    except OSError as error:
        raise UsageError(
            f"--rdzv-conf: cannot use {key} ({error.strerror}); name a PEM file with no password"
        ) from None
    return context


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decoded(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")
