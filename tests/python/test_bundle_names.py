"""Which name a model gets when nobody gives one, and what becomes of the weights that it had."""

import os
import resource

import pytest

import vramp
from harness import eventually, report, run, write_model


def attach_by_path(path):
    """As from_pretrained does."""
    return vramp._core.load_and_attach(os.fsencode(path), "host", "")[0]["w"].tobytes()


def generations():
    return {row["name"]: row["generation"] for row in report("ls") if row["kind"] == "bundle"}


def test_weights_saved_again_are_a_new_generation(tmp_path):
    file = write_model(tmp_path / "m/model.safetensors", {"w": b"first"})
    run("load", file.parent)
    run("load", file.parent, "--name", "release")
    write_model(file, {"w": b"second"})
    assert attach_by_path(file) == b"second"
    file.unlink()
    write_model(file.with_name("shard.safetensors"), {"w": b"third"})
    index = file.with_name("model.safetensors.index.json")
    index.write_text('{"weight_map": {"w": "shard.safetensors"}}')
    (tmp_path / "elsewhere").symlink_to(tmp_path)
    assert attach_by_path(tmp_path / "elsewhere/m" / index.name) == b"third"
    assert generations() == {"m": 3, "release": 1}


def test_a_new_commit_or_a_moved_link_is_a_new_generation(tmp_path):
    for version in ("aaa", "bbb"):
        cached = tmp_path / f"models--org--hub/snapshots/{version}/model.safetensors"
        assert attach_by_path(write_model(cached, {"w": version.encode()})) == version.encode()
        write_model(tmp_path / version / "model.safetensors", {"w": b"local"})
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(version)
        attach_by_path(tmp_path / "latest")
    assert generations() == {"hub": 2, "latest": 2}


def test_another_model_of_the_same_name_replaces_nothing(tmp_path):
    for owner in ("a", "b", "a"):
        attach_by_path(write_model(tmp_path / owner / "m/model.safetensors", {"w": b"x"}))
    assert generations() == {"m": 2, "m-2": 1}
    vramp.drop("m")
    attach_by_path(write_model(tmp_path / "b/m/model.safetensors", {"w": b"y"}))
    assert generations() == {"m-2": 2}


def test_a_moved_model_is_still_replaced_by_its_next_version(tmp_path):
    attach_by_path(write_model(tmp_path / "first/model.safetensors", {"w": b"x"}))
    moved = (tmp_path / "first").rename(tmp_path / "second")
    attach_by_path(moved)
    attach_by_path(write_model(moved / "model.safetensors", {"w": b"y"}))
    assert generations() == {"first": 2}


def test_memory_that_is_dropped_shows_until_it_is_let_go(tmp_path):
    model = write_model(tmp_path / "m.safetensors", {"w": bytes(1000)})
    held = [
        vramp.attach(vramp.load(model, "host")),
        vramp.SharedBuffer.create("b", 24, "U8", "host"),
    ]
    vramp.drop("b")
    vramp.load(write_model(model, {"w": b"newer"}), "host")
    dropped = {row["name"]: row for row in report("ls") if row["kind"] == "dropped"}
    assert {name: (row["bytes"], row["pids"]) for name, row in dropped.items()} == {
        "m": (1000, [os.getpid()]),
        "b": (24, [os.getpid()]),
    }
    assert b"dropped or replaced" in run("ls").stdout
    assert b"1000 B  bundle  dropped" in run("top").stdout
    assert b'name="m",pid="0",state="dropped"} 1000\n' in run("metrics").stdout
    vramp.drop("m")
    run("keeper", "--stop")
    vramp.load(model, "host")
    eventually(lambda: len(report("ls")) == 3)
    held.clear()
    assert [row["kind"] for row in report("ls")] == ["bundle"]


def test_a_process_at_its_limit_is_told_so_and_can_still_drop(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    run("load", write_model(tmp_path / "m.safetensors", {"w": b"x"}), preexec_fn=few_files)
    held = [vramp.SharedEvent.create("e", exist_ok=True) for _ in range(16)]
    with pytest.raises(vramp.Error, match="has 16 bundles and shared objects open"):
        vramp.SharedEvent.open("e")
    vramp.drop("m")
    held.pop().close()
    assert vramp.SharedEvent.open("e").count == 0
