"""A server without a GPU, with the kinds of state that engines have outside their memory.

It prints its pid, and answers each line with one line. Its argument is a temporary folder.
"""

import ctypes
import errno
import mmap
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

os.chdir(sys.argv[1])
Path("cache/kernels").mkdir(parents=True)
Path("cache/kernels/compiled").write_text("from a temporary library")
with Path("cache/kernels/compiled").open() as file:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    compiled = libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)

shared_file, shared_path = tempfile.mkstemp(dir="/dev/shm")
os.ftruncate(shared_file, 4096)
shared = mmap.mmap(shared_file, 4096)
semaphore = multiprocessing.get_context("fork").Semaphore(0)
nameless = tempfile.TemporaryFile(dir=".", buffering=0)  # noqa: SIM115
rewritten = Path("rewritten").open("w+b", buffering=0)  # noqa: SIM115
log = Path("log").open("a", buffering=1)  # noqa: SIM115

Path("sockets").mkdir()
local = socket.socket(socket.AF_UNIX)
local.bind(str(Path("sockets/local").resolve()))
local.listen()
listener = socket.create_server(("127.0.0.1", 0))
to_child = socket.create_connection(listener.getsockname())
from_parent, _ = listener.accept()

if os.fork() == 0:
    while from_parent.recv(1):
        shared[0] += 1
        semaphore.release()
        from_parent.send(b".")
    os._exit(0)


def greet():
    clients = []
    while True:
        clients.append(listener.accept()[0])
        clients[-1].send(b"hello")


def count():
    to_child.send(b".")
    to_child.recv(1)
    for file in (nameless, rewritten):
        file.write(b".")
    sizes = [os.fstat(file.fileno()).st_size for file in (nameless, rewritten)]
    print(shared[0], file=log)
    counts = [shared[0], Path(shared_path).read_bytes()[0], semaphore.get_value(), *sizes]
    return " ".join(map(str, counts))


def try_io_uring():
    libc.syscall(425, 1, ctypes.create_string_buffer(120))
    return errno.errorcode.get(ctypes.get_errno())


ANSWERS = {
    "where": lambda: f"{listener.getsockname()[1]} {shared_path}",
    "count": count,
    "compiled": lambda: ctypes.string_at(compiled).decode(),
    "clock": time.monotonic,
    "io_uring": try_io_uring,
    "complain": lambda: print("a complaint", file=sys.stderr, flush=True),
}
threading.Thread(target=greet, daemon=True).start()
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(ANSWERS[line.strip()](), flush=True)
