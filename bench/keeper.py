"""What a request costs the keeper, as the number of attached bundles grows.

python bench/keeper.py [COUNT...]

It needs the package vramp, and no GPU. The keeper holds a descriptor for each attachment and three
for each copy of a model. Where `ulimit -Hn` does not allow a copy for each bundle, several names
share one, and the report says how many copies there are.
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


def hold(paths: dict[str, Path], parent: Connection) -> None:
    """Loads and attaches the models, and keeps them until this process is ended."""
    held = [vramp.attach(vramp.load(path, "host", name=name)) for name, path in paths.items()]
    pairs = zip(held, paths.values(), strict=True)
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


def measure(folder: Path, counts: list[int], copies: int, holders: contextlib.ExitStack) -> None:
    spare, attached = write_model(folder / "spare"), 0
    files = [write_model(folder / str(number)) for number in range(copies)]
    requests: dict[str, Callable[[], object]] = {
        "attach": lambda: vramp.attach("0"),
        "load and drop": lambda: vramp.drop(vramp.load(spare, "host")),
    }
    first: dict[str, float] = {}
    for count in counts:
        while attached < count:
            end = min(count, attached + BUNDLES_OF_A_PROCESS)
            paths = {str(number): files[number % copies] for number in range(attached, end)}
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
            state = f"{count:6} attached, {min(count, copies):6} copies"
            print(f"{state}, {name:14}{cost:6.1f} µs ({ratio:.2f}x)", flush=True)


def main() -> None:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    counts = sorted(map(int, sys.argv[1:])) or [100, 1000, 10_000]
    copies = min(counts[-1], (descriptors - counts[-1] - 100) // 3)
    if copies < min(counts[-1], BUNDLES_OF_A_PROCESS):
        sys.exit(f"`ulimit -Hn` is {descriptors}, which is too few for {counts[-1]} bundles.")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as holders:
        os.environ["VRAMP_DIR"] = f"{folder}/keeper"
        measure(Path(folder), counts, copies, holders)


if __name__ == "__main__":
    main()
