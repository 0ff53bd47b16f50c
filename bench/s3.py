"""Loads one safetensors file from an S3 server on this machine, by vramp and by Run:ai's streamer.

    AWS_ENDPOINT_URL=http://127.0.0.1:9000 python bench/s3.py s3://BUCKET/KEY LOCAL_COPY

The keys come from the usual variables. Each load is the first in a process of its own, and its
tensors are checked against the local copy. For latency, a relay holds back each request.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import socket
import statistics
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import safetensors.torch
import torch

import vramp.torch

StateDict = dict[str, torch.Tensor]
DEVICE = "cuda" if torch.cuda.device_count() > 0 else "cpu"


def by_vramp(url: str) -> StateDict:
    return vramp.torch.load_file(url, DEVICE)


def by_runai(url: str) -> StateDict:
    """The streamer uses its buffer again, so a tensor has to be copied."""
    import runai_model_streamer

    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        return {name: one.to(DEVICE, copy=True) for name, one in streamer.get_tensors()}


def forward_requests(client: socket.socket, server: socket.socket, delay: float) -> None:
    with contextlib.suppress(OSError):
        while request := client.recv(2**16):
            time.sleep(delay)
            server.sendall(request)
        server.shutdown(socket.SHUT_WR)


def relay(client: socket.socket, address: tuple[str, int], delay: float) -> None:
    time.sleep(delay)  # Connecting takes a round trip too.
    with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=forward_requests, args=(client, server, delay), daemon=True).start()
        buffer = memoryview(bytearray(2**20))
        while count := server.recv_into(buffer):
            client.sendall(buffer[:count])


def delayed_endpoint(endpoint: str, delay: float) -> str:
    target, listener = urllib.parse.urlsplit(endpoint), socket.create_server(("127.0.0.1", 0))

    def accept() -> None:
        while True:
            arguments = listener.accept()[0], (target.hostname, target.port), delay
            threading.Thread(target=relay, args=arguments, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def measure(load: Callable[[str], StateDict], url: str, copy: str) -> tuple[float, float]:
    """The seconds, and the most host memory that it took beside the tensors, in GiB."""
    import runai_model_streamer  # noqa: F401

    torch.zeros(1, device=DEVICE)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    tensors = load(url)
    seconds = time.perf_counter() - start
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    expected = safetensors.torch.load_file(copy)
    if not all(torch.equal(tensors[name].cpu(), one) for name, one in expected.items()):
        raise RuntimeError(f"{load.__name__} has loaded wrong bytes")
    return seconds, (grown - sum(one.nbytes for one in tensors.values() if one.is_cpu)) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("copy")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    endpoint, size = os.environ["AWS_ENDPOINT_URL"], os.path.getsize(options.copy)
    os.environ.update(
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0", AWS_EC2_METADATA_DISABLED="true"
    )
    print(f"{size / 1e9:.2f} GB onto {DEVICE}; the median of {options.rounds} loads")
    for milliseconds in 0, 30:
        address = delayed_endpoint(endpoint, milliseconds / 1000) if milliseconds else endpoint
        os.environ.update(AWS_ENDPOINT_URL=address, RUNAI_STREAMER_S3_ENDPOINT=address)
        for load in by_vramp, by_runai:
            runs = []
            for _ in range(options.rounds):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    runs.append(process.submit(measure, load, options.url, options.copy).result())
            seconds, memory = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{milliseconds:2} ms  {load.__name__[3:]:6} {seconds:6.2f} s "
                f"{size / seconds / 1e9:5.2f} GB/s {memory:5.2f} GiB of host memory beside"
            )


if __name__ == "__main__":
    main()
