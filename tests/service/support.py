"""Models and small tools that the service's tests share."""

import datetime
import ipaddress
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
import numpy as np
import onnx
import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from onnx import helper

from bench import tiny_models

LINEAR = tiny_models.linear(0)
OTHER_LINEAR = tiny_models.linear(1)
EMBEDDING = tiny_models.embedding()
ECHO = tiny_models.build(
    [helper.make_node("Identity", ["x"], ["y"])], {"x": (np.float32, ["n"])}, {"y": (np.float32, ["n"])}
)
EIGHT_ROWS = "max=batch:8"
GRPC_LIVE = "/inference.GRPCInferenceService/ServerLive"


def marked(fault, variant=0):
    """An input for the linear models that makes the driver simulate `error`, `crash`, `hang` or `stall`."""
    marker = {"error": b"!!error!", "crash": b"!!crash!", "hang": b"!!hang!!", "stall": b"!!stall!"}[fault]
    return {"x": np.frombuffer(marker + bytes([variant] * 8), np.float32).reshape(1, 4)}


def serves(server, name, model=LINEAR, **size):
    inputs = model.inputs(**size)
    return model.is_right(inputs, server.infer(name, inputs))


def refusal(response, status):
    """The message of an error, which must have this status and the one form that clients read."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    message = response.json()["error"]
    assert not any(path in message for path in ("/tmp/", "site-packages", "Traceback", "fuseline-uploads")), message
    return message


def eventually(condition, seconds=60):
    """Asks less often as time passes, since asking takes the cores from what it waits for."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.02 + waited / 20, 0.1))
    return result


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


@contextmanager
def stalled(server, rows=1):
    """Keeps a lane busy for a second from about now, so that requests queue up behind it."""
    with ThreadPoolExecutor(1) as thread:
        request = thread.submit(server.post, "linear", {"x": marked("stall")["x"].repeat(rows, 0)})
        time.sleep(0.2)
        yield request
        assert request.result().status_code == 200


@contextmanager
def traffic(call, clients=2, pause=0.005):
    """Repeats `call` until the block ends, and collects its results."""
    results, stop = [], threading.Event()

    def repeat():
        while not stop.wait(pause):
            results.append(call())

    with ThreadPoolExecutor(clients) as threads:
        loops = [threads.submit(repeat) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
        for loop in loops:
            loop.result()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def peers(port):
    """The ports of the clients whose connections a server's process still has open at this port."""
    return {end.raddr.port for end in psutil.net_connections("tcp") if end.pid and end.raddr and end.laddr.port == port}


def grpc_channel(server):
    """With a connection of its own."""
    return grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)])


@contextmanager
def unfinished(*requests):
    """Makes the requests of gRPC calls, each of which sends these and then nothing until the block ends."""
    over = threading.Event()

    def for_one_call():  # Each call reads in its own thread, and threads that share an iterator can crash Python.
        yield from requests
        over.wait()

    try:
        yield for_one_call
    finally:
        over.set()


def descendants(server, module=""):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        try:
            if not module or module in process.cmdline():
                found.append(process)
        except psutil.Error:
            continue
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def with_external_data(model, location):
    """The model's bytes with its weights moved to `location`, and that file's bytes."""
    proto, data = onnx.load_from_string(model), b""
    for tensor in proto.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, "placeholder", len(data), len(tensor.raw_data))
        tensor.external_data[0].value = location
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    return proto.SerializeToString(), data


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def fuseline(*arguments, env=None):
    command = [sys.executable, "-m", "service", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def behind_a_stall(server, name, requests):
    """The responses, and the number of batches that they took."""
    before = server.stats(name)["execution_count"]
    with stalled(server):
        responses = together(*(partial(server.post, name, inputs) for inputs in requests))
    return responses, server.stats(name)["execution_count"] - before - (name == "linear")
