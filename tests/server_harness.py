"""Servers on the loopback address: a web server with faults, and MinIO, a real S3 server."""

import contextlib
import http.server
import os
import re
import socket
import subprocess
import threading
import urllib.parse
import urllib.request

from harness import ROOT, eventually

MINIO = ROOT / "build/minio/bin/minio"
KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "very/secret+word"}


class Files(http.server.BaseHTTPRequestHandler):
    """Serves the server's `folder`. Its `fault(handler)` comes first, and may answer instead."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.close_connection = sent is not None
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[:sent])
        return True

    def serve(self, has_ranges=True, sent=None):
        path = self.server.folder / urllib.parse.unquote(self.path.partition("?")[0])[1:]
        if not path.is_file():
            return self.answer(404)
        content, tag = path.read_bytes(), f'"{path.stat().st_mtime_ns}"'
        if not has_ranges:
            return self.answer(200, content, sent, ETag=tag)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= len(content):
            return self.answer(416, Content_Range=f"bytes */{len(content)}")
        part = content[first : last + 1]
        place = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return self.answer(206, part, sent, ETag=tag, Content_Range=place)

    def do_GET(self):
        with self.server.lock:
            self.server.requests.append((self.path, self.headers["Range"]))
            self.number = len(self.server.requests)
        self.server.fault(self) or self.serve()


class WebServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), Files)
        self.folder, self.requests, self.lock = folder, [], threading.Lock()
        self.fault = lambda _: False
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


def is_ready(endpoint):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{endpoint}/minio/health/cluster"):
        return True


@contextlib.contextmanager
def s3_server(folder):
    """Its address. It has the bucket `models`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = dict(zip(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], KEYS.values(), strict=True))
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(folder)}
    command = [MINIO, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            eventually(lambda: is_ready(f"http://{address}"))
            put_object(f"http://{address}", "", os.devnull)
            yield f"http://{address}"
        finally:
            server.kill()


def put_object(endpoint, key, path):
    url = f"{endpoint}/models/{urllib.parse.quote(key)}".removesuffix("/")
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(KEYS.values())]
    body = ["--upload-file", path] if key else ["--request", "PUT"]
    header = ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    subprocess.run(["curl", "--silent", "--fail", *signed, *header, *body, url], check=True)
