"""Models on a web server and in S3, all on the loopback address."""

import json
import random
import signal
import ssl
import struct
import subprocess
import time
import urllib.parse

import pytest

from harness import MIB, eventually, failure, names, report, run, start, write_model
from server_harness import KEYS, MINIO, Files, WebServer, put_object, s3_server

TENSORS = {
    "large": random.Random(1).randbytes(5 * MIB + 3),
    "empty": b"",
    "small": b"abc",
    "last": random.Random(2).randbytes(MIB),
}


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in *KEYS, "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "AWS_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def web(tmp_path):
    write_model(tmp_path / "m/model.safetensors", TENSORS)
    with WebServer(tmp_path) as server:
        yield server


def load_and_check(url, device="host"):
    loaded = report("load", url, "--device", device)
    assert {name: run("cat", loaded["name"], name).stdout for name in TENSORS} == TENSORS
    return loaded


def refusal(url):
    message = failure("load", url, "--device", "host")
    assert names() == []
    return message


def write_shards(folder):
    places = {"large": "a b+1.safetensors", "empty": "a b+1.safetensors"}
    places |= {"small": "ü2.safetensors", "last": "ü2.safetensors"}
    for shard in set(places.values()):
        write_model(folder / shard, {key: TENSORS[key] for key in places if places[key] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_a_file_is_read_in_ranges_and_only_once(web, command_device):
    url = f"{web.url}/m/model.safetensors"
    loaded = load_and_check(url, command_device)
    assert (loaded["name"], loaded["source"]) == ("m", url)
    assert len({wanted for _, wanted in web.requests}) > 3
    assert report("load", f"{web.url}/m/", "--device", command_device)["reused"]
    assert "no local file" in failure("park", "m")
    write_model(web.folder / "m/model.safetensors", {"w": b"new"})
    assert report("load", url, "--device", command_device)["generation"] == 2


@pytest.mark.parametrize("path", ["sharded/", "sharded/model.safetensors.index.json"])
def test_an_index(web, path):
    write_shards(web.folder / "sharded")
    assert load_and_check(f"{web.url}/{path}")["name"] == "sharded"
    assert len(report("inspect", f"{web.url}/{path}")["files"]) == 2
    run("drop", "sharded")
    write_model(web.folder / "sharded/ü2.safetensors", {"small": b"abc"})
    assert "2.safetensors' lacks tensor 'last'" in refusal(f"{web.url}/{path}")


def redirect(handler):
    if not handler.path.startswith("/m/"):
        return handler.answer(302, b"moved", Location="/m/model.safetensors")


FAULTS = {
    "a redirect": redirect,
    "no ranges": lambda handler: handler.serve(has_ranges=False),
    "throttling": lambda handler: handler.number % 2 and handler.answer(429, Retry_After=0),
    "every answer cut": lambda handler: handler.serve(sent=300_000 if handler.number > 1 else 1000),
    "a cut without ranges": lambda one: one.serve(False, 2 * MIB if one.number == 2 else None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_servers_do(web, fault):
    web.fault = FAULTS[fault]
    load_and_check(f"{web.url}/{'old' if fault == 'a redirect' else 'm'}/model.safetensors")


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [("float16", "no ranges"), ("float32", None), ("bfloat16", "every answer cut")],
)
def test_a_conversion_equals_that_of_the_local_file(web, command_device, dtype, fault):
    # The odd sizes put the elements astride the ends of parts, answers and buffers.
    noise = random.Random(3).randbytes
    tensors = {
        "odd": b"a",
        "wide": ("F32", [2 * MIB + 1], noise(8 * MIB + 4)),
        "empty": ("F32", [0], b""),
        "bytes": noise(MIB + 2),
        "narrow": ("F16", [MIB + 1], noise(2 * MIB + 2)),
        "known": ("F32", [2], struct.pack("<2f", 1, -2)),
    }
    path = write_model(web.folder / "mixed.safetensors", tensors)
    web.fault = FAULTS.get(fault, web.fault)
    for name, source in ("local", path), ("remote", f"{web.url}/{path.name}"):
        loaded = report(
            "load", source, "--name", name, "--dtype", dtype, "--device", command_device
        )
        assert not loaded["reused"]
    for key in tensors:
        assert run("cat", "remote", key).stdout == run("cat", "local", key).stdout, key
    known = {"float16": "003c00c0", "float32": "0000803f000000c0", "bfloat16": "803f00c0"}
    assert run("cat", "remote", "known").stdout.hex() == known[dtype]


@pytest.mark.parametrize("is_shorter", [False, True])
def test_a_file_that_changes_during_the_load(web, is_shorter):
    def change_after_the_first(handler):
        if handler.number > 1:
            return False
        other = {"w": b""} if is_shorter else {**TENSORS, "small": b"xyz"}
        write_model(web.folder / "next", other)
        content = (web.folder / "m/model.safetensors").read_bytes()
        (web.folder / "next").replace(web.folder / "m/model.safetensors")
        place = f"bytes 0-999/{len(content)}"
        return handler.answer(206, content[:1000], ETag='"old"', Content_Range=place)

    web.fault = change_after_the_first
    assert "changed while it was being read" in refusal(f"{web.url}/m/model.safetensors")


def test_a_folder_whose_missing_files_are_forbidden(web):
    (web.folder / "m/model.safetensors").rename(web.folder / "m/part.safetensors")
    index = {"weight_map": dict.fromkeys(TENSORS, "part.safetensors")}
    (web.folder / "m/model.safetensors.index.json").write_text(json.dumps(index))
    web.fault = lambda one: not (web.folder / one.path[1:]).exists() and one.answer(403)
    assert "answers 403" in refusal(f"{web.url}/other/")
    load_and_check(f"{web.url}/m/")


def test_a_file_without_a_version_comes_in_one_answer(web):
    def without_etag(handler):
        handler.answer = lambda *given, ETag, **headers: Files.answer(handler, *given, **headers)

    requests = []
    for fault in web.fault, without_etag:
        web.fault, web.requests = fault, []
        load_and_check(f"{web.url}/m/model.safetensors")
        requests.append(len(web.requests))
    assert requests[0] > requests[1] == 2  # The first is for the header.


def test_failures_are_named_without_secrets(web):
    def url_of(path):
        return f"{web.url.replace('//', '//user:hidden@')}/{path}?token=hidden"

    (web.folder / "page").write_text("<html>Please log in.</html>")
    (web.folder / "empty").touch()
    messages = [refusal(url_of(path)) for path in ["none", "page", "nothing/", "empty"]]
    assert "the server answers 404" in messages[0]
    assert "is an HTML" in messages[1]
    assert "no safetensors files were found" in messages[2]
    web.fault = lambda handler: handler.answer(403, b"<Code>Denied</Code> hidden")
    messages.append(refusal(url_of("m/model.safetensors")))
    assert "answers 403 (Denied)" in messages[-1]
    web.fault = lambda _: False
    messages += [failure(command, url_of("m")) for command in ("drop", "park", "wake")]
    messages.append(refusal(url_of("m").replace("http", "HTTP")))
    messages += [str(load_and_check(url_of("m/model.safetensors"))), str(report("ls"))]
    assert [one for one in messages if "hidden" in one] == []
    assert all(path.endswith("?token=hidden") for path, _ in web.requests)


def test_a_query_is_part_of_a_files_identity_and_is_not_remembered(web):
    for query, is_reused in ("1", False), ("2", False), ("2", True):
        loaded = report("load", f"{web.url}/m/model.safetensors?id={query}", "--device", "host")
        assert loaded["reused"] == is_reused
    assert "cannot be remembered" in failure("load", f"{web.url}/m/?id=1", "--remember")


def test_a_server_that_stays_busy_and_ctrl_c(web):
    web.fault = lambda handler: handler.number > 1 and handler.answer(503, Retry_After=50)
    loading = start("load", f"{web.url}/m/model.safetensors", "--device", "host")
    eventually(lambda: len(web.requests) > 1)
    time.sleep(0.05)
    loading.send_signal(signal.SIGINT)
    loading.communicate(timeout=20)
    assert (loading.returncode, names()) == (1, [])
    for status in 500, 503:
        web.fault = lambda handler, status=status: handler.answer(status)
        assert f"answers {status}" in refusal(f"{web.url}/m/model.safetensors")
    web.requests.clear()
    web.fault = lambda handler: handler.number <= 6 and handler.answer(503)
    load_and_check(f"{web.url}/m/model.safetensors")


def test_https_needs_a_certificate_that_is_trusted(web, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with WebServer(tmp_path, tls) as secure:
        assert "certificate" in refusal(f"{secure.url}/m/model.safetensors")
        monkeypatch.setenv("CURL_CA_BUNDLE", str(certificate))
        load_and_check(f"{secure.url}/m/model.safetensors")
        run("drop", "m")
        secure.fault = lambda one: one.answer(302, Location=f"{web.url}/m/model.safetensors")
        refusal(f"{secure.url}/m/model.safetensors")
    assert web.requests == []


def test_a_listing_of_several_pages_in_another_region(web, monkeypatch):
    def act_as_s3(handler):
        if "/eu-west-3/s3/" not in handler.headers["Authorization"]:
            return handler.answer(301, x_amz_bucket_region="eu-west-3")
        query = urllib.parse.parse_qs(handler.path.partition("?")[2])
        if query.get("continuation-token") == ["a+b=&"]:
            return handler.answer(200, b"<Key>m/model.safetensors</Key>")
        first = b"<Key>m/a</Key><NextContinuationToken>a+b=&amp;</NextContinuationToken>"
        handler.path = handler.path.removeprefix("/bucket")
        return bool(query) and handler.answer(200, first)

    web.fault = act_as_s3
    for name, value in {**KEYS, "AWS_ENDPOINT_URL": web.url}.items():
        monkeypatch.setenv(name, value)
    load_and_check("s3://bucket/m/")


@pytest.mark.skipif(not MINIO.exists(), reason="needs the MinIO that `make test` installs")
def test_a_real_s3_server(tmp_path, monkeypatch):
    with s3_server(tmp_path) as endpoint:
        for file in write_shards(tmp_path / "sharded").iterdir():
            put_object(endpoint, f"my models/v=1/{file.name}", file)
        put_object(endpoint, "one.safetensors", write_model(tmp_path / "one", TENSORS))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert "No AWS keys were found" in refusal("s3://models/one.safetensors")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEYS["AWS_ACCESS_KEY_ID"])
        assert "has no secret" in refusal("s3://models/one.safetensors")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "(SignatureDoesNotMatch)" in refusal("s3://models/one.safetensors")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEYS["AWS_SECRET_ACCESS_KEY"])
        assert "no safetensors files" in refusal("s3://models/other")
        for path in "/one.safetensors", "", "/my models/v=1", "/my models/v=1/":
            load_and_check(f"s3://models{path}")

        run("drop", "--all")
        for name in *KEYS, "AWS_ENDPOINT_URL":
            monkeypatch.delenv(name)
        (tmp_path / ".aws").mkdir()
        keys = "aws_access_key_id = {}\r\nAWS_SECRET_ACCESS_KEY: {}\r\n".format(*KEYS.values())
        (tmp_path / ".aws/credentials").write_text(
            f"\ufeff[default]\r\n; Mine:\r\n[work]\r\n{keys}"
        )
        (tmp_path / ".aws/config").write_text(f"[profile work]\nendpoint_url={endpoint}/\n")
        monkeypatch.setenv("AWS_PROFILE", "typo")
        assert "AWS_PROFILE names 'typo'" in refusal("s3://models/one.safetensors")
        monkeypatch.setenv("AWS_PROFILE", "work")
        load_and_check("s3://models/one.safetensors")
