"""What a saved program has to do with other programs, which go on running meanwhile."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys

import pytest

from harness import eventually, failure, start
from saving_harness import pause_criu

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
def save_after(images, tmp_path, monkeypatch):
    """Saves, and calls a function when the tree is stopped and surveyed, and CRIU has not begun."""
    ready = pause_criu("dump", tmp_path, monkeypatch)

    def save_after(deed, *options):
        """Returns what the save complains of."""
        with start("save", "chat", images.folder, *options) as save:
            eventually(lambda: ready.exists() or save.poll() is not None)
            assert ready.exists(), save.stderr.read()
            try:
                save_after.kept_open = deed()  # A socket that it returns must outlast the save.
            finally:
                ready.unlink()
            complaint = save.communicate()[1].decode()
        assert bool(complaint) == bool(save.returncode), complaint
        return complaint

    return save_after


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
def test_what_a_client_does_just_before_the_dump(save_after, images, tmp_path, family, deed):
    server = Server(images, family, tmp_path)
    with server.client:
        assert save_after(lambda: DEEDS[deed](server)) == ""
    assert server.running.process.wait(30) == 0
    server.running = images.restore()
    assert server.running.ask("drain") == "hung up"
    server.greeted_client().close()


def test_a_client_that_gives_up_unaccepted_fails_the_save(save_after, images, tmp_path):
    server = Server(images, socket.AF_UNIX, tmp_path)
    server.client.close()
    assert "closed in-flight socket" in save_after(lambda: server.connect().close())
    assert (server.running.ask("drain"), images.files()) == ("hung up", [])


def test_a_signal_to_end_it_during_the_save_does_not_end_the_restores(save_after, images):
    running = images.start(command=["sh", "-c", "echo $$; exec cat"])
    assert running.ask("started") == "started"
    assert save_after(lambda: os.kill(int(running.pid), signal.SIGTERM), "--keep-running") == ""
    assert running.process.wait(30) == 143
    assert images.restore().ask("alive") == "alive"


def test_a_temporary_file_that_another_program_extends_during_the_save(
    save_after, images, tmp_path
):
    shared = tmp_path / "shared"
    shared.write_text("as saved\n")
    script = 'exec 3<>"$0"; echo $$; read -r line; cat <&3'
    images.start(command=["sh", "-c", script, shared])
    assert save_after(lambda: shared.write_text("much longer\n")) == ""
    assert images.restore().ask("") == "as saved"


@pytest.fixture
def new_network(criu):
    """Moves this thread to a new network namespace, which has only the loopback device."""
    libc, network = ctypes.CDLL(None), 0x4000_0000
    set_flags, set_address = 0x8914, 0x8916

    def new_network(*addresses):
        assert libc.unshare(network) == 0
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", 1))
            for address in map(socket.inet_aton, addresses):
                request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, address)
                fcntl.ioctl(any_socket, set_address, request)

    with open("/proc/thread-self/ns/net") as own:
        yield new_network
        assert libc.setns(own.fileno(), network) == 0


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
def test_connections_do_not_need_the_machines_old_address(new_network, images, family):
    script = f"""
import os, socket, sys
family = socket.{family}
listener = socket.create_server(("", 8000), family=family, dualstack_ipv6=family == socket.AF_INET6)
near, far = socket.create_connection(("192.0.2.1", 8000)), listener.accept()[0]
print(os.getpid())
client = listener.accept()[0]
print(client.recv(1))
sys.stdin.readline()
print(near.send(b"!"), far.recv(1), client.recv(9))
"""
    if family == "AF_INET6" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    new_network("192.0.2.1")
    running = images.start(command=[sys.executable, "-u", "-c", script])
    with socket.create_connection(("192.0.2.1", 8000)) as client:
        client.send(b"-unread")
        assert running.answer() == "b'-'"
        images.save()
    new_network()
    assert images.restore().ask("") == "1 b'!' b'unread'"


def start_client(images, path, kind, answer):
    connecting = f"client = socket.socket(socket.AF_UNIX, {int(kind)})\nclient.connect({path!r})"
    return images.start_python(connecting, answer)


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
