"""`fake_cloud.py COMMAND...` becomes the command, beside a mock of three clouds' metadata services.

The mock is on 127.0.0.1:1338. It answers as `cloud.json` says, and adds a dot to `polls` for each.
"""

import json
import os
import sys
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from resil.core.system.processes import die_with

GCP = "/computeMetadata/v1/instance/"
AWS, AZURE = "/latest/meta-data/spot/instance-action", "/metadata/scheduledevents?api-version="


def answer(method, path, headers):
    state = json.loads(Path("cloud.json").read_text()) if os.path.exists("cloud.json") else {}
    token = f"token-{state.get('tokens', 1)}"
    if path.startswith((AWS, AZURE, f"{GCP}preempted")):
        with open("polls", "a") as file:
            file.write(".")
    if state.get("broken"):
        return 503, ""
    if (method, path) == ("PUT", "/latest/api/token"):
        return (200, token) if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
    if path == AWS:
        if headers["X-aws-ec2-metadata-token"] != token:
            return 401, ""
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + state.get("in", 0)))
        return (
            (200, json.dumps({"action": state["action"], "time": at}))
            if "in" in state
            else (404, "")
        )
    if path.startswith(GCP) and headers["Metadata-Flavor"] == "Google":
        values = {"preempted": state.get("preempted", "FALSE")}
        values["maintenance-event"] = state.get("maintenance", "NONE")
        return 200, values[path.removeprefix(GCP)]
    if path.startswith("/metadata/instance/compute/name?") and headers["Metadata"] == "true":
        return 200, "our-vm"
    if path.startswith(AZURE) and headers["Metadata"] == "true":
        events = [
            {
                "EventType": kind,
                "Resources": [machine],
                "NotBefore": "" if left is None else formatdate(time.time() + left, usegmt=True),
            }
            for kind, machine, left in state.get("events", [])
        ]
        return 200, json.dumps({"DocumentIncarnation": 1, "Events": events})
    return 403, ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = answer(self.command, self.path, self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "there is a way out"
    server, parent = HTTPServer(("127.0.0.1", 1338), Handler), os.getpid()
    if not os.fork():
        die_with(parent)
        server.serve_forever()
    os.execvp(sys.argv[1], sys.argv[1:])
