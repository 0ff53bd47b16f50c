"""What a request costs the keeper, as the number of attached bundles grows.

python bench/keeper.py [COUNT...]

It needs the package vramp, and no GPU. The keeper holds four descriptors for each attached bundle,
so a count is passed over if `ulimit -Hn` does not allow it.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import vramp

BUNDLES_OF_A_PROCESS = 1000
REQUESTS = 500


def write_model(path: Path) -> Path:
    header = json.dumps({"w": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + os.urandom(8))
    return path


def hold(paths: list[Path], parent: Connection) -> None:
    """Loads and attaches the models, and keeps them until this process is ended."""
    held = [vramp.attach(vramp.load(path, "host")) for path in paths]
    pairs = zip(held, paths, strict=True)
    parent.send(all(one["w"].tobytes() == path.read_bytes()[-8:] for one, path in pairs))
    parent.recv()


def keeper_pid(directory: Path) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(str(directory / "keeper.sock"))
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", peer)[0])


def microseconds_of(keeper: int, request: Callable[[], object]) -> float:
    """The keeper's own CPU time for one request, as the least of three rounds."""

    def nanoseconds() -> int:
        return int(Path(f"/proc/{keeper}/schedstat").read_text().split()[0])

    rounds = []
    for _ in range(3):
        start = nanoseconds()
        for _ in range(REQUESTS):
            request()
        rounds.append(nanoseconds() - start)
    return min(rounds) / REQUESTS / 1000


def measure(folder: Path, counts: list[int], holders: contextlib.ExitStack) -> None:
    spare, attached = write_model(folder / "spare"), 0
    requests: dict[str, Callable[[], object]] = {
        "attach": lambda: vramp.attach("0"),
        "load and drop": lambda: vramp.drop(vramp.load(spare, "host")),
    }
    first: dict[str, float] = {}
    for count in counts:
        while attached < count:
            end = min(count, attached + BUNDLES_OF_A_PROCESS)
            paths = [write_model(folder / str(number)) for number in range(attached, end)]
            time.sleep(0.02)  # A load waits for a file that has only just been written.
            ours, theirs = multiprocessing.Pipe()
            holder = multiprocessing.get_context("spawn").Process(target=hold, args=(paths, theirs))
            holder.start()
            holders.enter_context(ours)
            holders.callback(holder.kill)
            theirs.close()
            if not ours.recv():
                raise RuntimeError("a bundle has other bytes than its file")
            attached = end
        keeper = keeper_pid(folder / "keeper")
        for name, request in requests.items():
            cost = microseconds_of(keeper, request)
            ratio = cost / first.setdefault(name, cost)
            print(f"{count:6} attached, {name:14}{cost:6.1f} µs ({ratio:.2f}x)", flush=True)


def main() -> None:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    counts = sorted(map(int, sys.argv[1:])) or [100, 1000, 10_000]
    possible = [count for count in counts if 4 * count + 100 <= descriptors]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as holders:
        os.environ["VRAMP_DIR"] = f"{folder}/keeper"
        measure(Path(folder), possible, holders)
    for count in counts[len(possible) :]:
        print(f"{count:6} attached: not measured, since `ulimit -Hn` is {descriptors}")


if __name__ == "__main__":
    main()
