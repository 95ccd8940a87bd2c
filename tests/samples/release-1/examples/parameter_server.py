"""Linear regression. Each server holds a slice of the weights; trainers pull and push.

resil launch --run-mode ps --server-num 2 --trainer-num 2 docs/examples/parameter_server.py

The messages are bare floats with no login, so keep this to a network that you trust.
"""

import os
import socket
import socketserver
import struct
import time

import torch

SLICE, STEPS, LEARNING_RATE = 4, 200, 0.05
MESSAGE = struct.Struct(f"{SLICE}f")


def address(endpoint):
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def serve():
    weights = torch.zeros(SLICE)

    class Trainer(socketserver.StreamRequestHandler):
        def handle(self):
            while gradient := self.rfile.read(MESSAGE.size):
                weights.sub_(LEARNING_RATE * torch.tensor(MESSAGE.unpack(gradient)))
                self.wfile.write(MESSAGE.pack(*weights.tolist()))

    with socketserver.ThreadingTCPServer(address(os.environ["RESIL_ENDPOINT"]), Trainer) as server:
        server.serve_forever()  # resil stops it when the trainers are done


def connect(endpoint, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return socket.create_connection(address(endpoint), timeout_s)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout_s} s for the server at {endpoint}") from None
            time.sleep(0.05)


def exchange(server, gradient):
    server.sendall(MESSAGE.pack(*gradient.tolist()))
    return torch.tensor(MESSAGE.unpack(server.recv(MESSAGE.size, socket.MSG_WAITALL)))


def train():
    servers = [connect(each) for each in os.environ["RESIL_SERVER_ENDPOINTS"].split(",")]
    truth = torch.arange(float(SLICE * len(servers)))
    gradient = torch.zeros_like(truth)
    for _ in range(STEPS):
        weights = torch.cat(list(map(exchange, servers, gradient.split(SLICE)))).requires_grad_()
        points = torch.randn(32, len(truth))
        loss = (points @ weights - points @ truth).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
    print(f"trainer {os.environ['ROLE_RANK']}: loss {loss.item():.4f}")


if __name__ == "__main__":
    serve() if os.environ["ROLE_NAME"] == "server" else train()
