"""A saved program's connections to other programs, which go on running meanwhile."""

import os
import shutil
import socket
import sys

import pytest

from harness import failure, start

SERVER = """
import os, socket, sys
family = socket.AddressFamily[sys.argv[1]]
listener = socket.create_server(sys.argv[2] or ("127.0.0.1", 0), family=family)
print(os.getpid())
for line in sys.stdin:
    if line == "port\\n":
        print(listener.getsockname()[1])
    if line == "accept\\n":
        connection, _ = listener.accept()
        print(connection.send(b"!"))
    if line == "drain\\n":
        try:
            while connection.recv(100):
                pass
        except ConnectionError:
            pass
        print("hung up")
"""


@pytest.fixture
def before_the_dump(criu, tmp_path, monkeypatch):
    """Makes CRIU wait, before each dump, until the returned pipe has been opened and closed."""
    pipe, script = tmp_path / "pipe", tmp_path / "bin/criu"
    os.mkfifo(pipe)
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\n[ $1 != dump ] || cat "{pipe}"\nexec "{shutil.which("criu")}" "$@"\n'
    )
    script.chmod(0o700)
    monkeypatch.setenv("PATH", str(script.parent), prepend=":")
    return pipe


class Server:
    """A savable server with one client."""

    def __init__(self, images, family, folder):
        self.family = family
        path = str(folder / "socket") if family == socket.AF_UNIX else ""
        self.running = images.start(command=[sys.executable, "-u", "-c", SERVER, family.name, path])
        self.address = path or ("127.0.0.1", int(self.running.ask("port")))
        self.client = self.greeted_client()

    def connect(self):
        client = socket.socket(self.family)
        client.connect(self.address)
        return client

    def greeted_client(self):
        client = self.connect()
        assert (self.running.ask("accept"), client.recv(1)) == ("1", b"!")
        return client


DEEDS = {
    "sends": lambda server: server.client.send(b"unread"),
    "leaves": lambda server: server.client.close(),
    "sends and leaves": lambda server: (server.client.send(b"unread"), server.client.close()),
    "stops writing": lambda server: server.client.shutdown(socket.SHUT_WR),
    "connects again": lambda server: server.connect(),
}


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET], ids=["unix", "tcp"])
@pytest.mark.parametrize("deed", DEEDS)
def test_what_a_client_does_just_before_the_dump(before_the_dump, images, tmp_path, family, deed):
    server = Server(images, family, tmp_path)
    with server.client, start("save", "chat", images.folder) as save:
        with before_the_dump.open("w"):
            kept_open = DEEDS[deed](server)
        assert save.wait() == 0, save.stderr.read()
        del kept_open
    assert server.running.process.wait(30) == 0
    server.running = images.restore()
    assert server.running.ask("drain") == "hung up"
    server.greeted_client().close()


def test_a_client_that_gives_up_unaccepted_fails_the_save(before_the_dump, images, tmp_path):
    server = Server(images, socket.AF_UNIX, tmp_path)
    server.client.close()
    with start("save", "chat", images.folder) as save:
        with before_the_dump.open("w"):
            server.connect().close()
        assert (save.wait(), b"closed in-flight socket" in save.stderr.read()) == (1, True)
    assert (server.running.ask("drain"), images.files()) == ("hung up", [])


def start_client(images, path, kind, answer):
    script = f"import os, socket, sys\nclient = socket.socket(socket.AF_UNIX, {int(kind)})\n"
    script += f"client.connect({path!r})\nprint(os.getpid())\n"
    script += f"for _ in sys.stdin: print({answer})"
    return images.start(command=[sys.executable, "-u", "-c", script])


def test_a_connection_that_could_not_be_restored_fails_the_save(images, tmp_path):
    path = str(tmp_path / "socket")
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        running = start_client(images, path, socket.SOCK_STREAM, "client.recv(1)")
        assert "has not accepted the connection" in failure("save", "chat", images.folder)
        with listener.accept()[0] as connection, open(__file__) as file:
            socket.send_fds(connection, [b"!"], [file.fileno()])
            assert "has sent it a file descriptor" in failure("save", "chat", images.folder)
            assert running.ask("") == "b'!'"
            images.save()
    assert images.restore().ask("") == "b''"


@pytest.mark.parametrize("start_of_name", ["", "\0"], ids=["path", "abstract"])
def test_a_datagram_socket_needs_its_peer_and_finds_it(images, tmp_path, start_of_name):
    path = tmp_path / "log"

    def serve():
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        peer.bind(f"{start_of_name}{path}")
        return peer

    with serve():
        start_client(images, f"{start_of_name}{path}", socket.SOCK_DGRAM, "client.send(b'!')")
        images.save()
    assert f"{path}', which nothing serves" in images.refusal()
    path.unlink(missing_ok=True)
    with serve() as peer:
        assert (images.restore().ask(""), peer.recv(1)) == ("1", b"!")
