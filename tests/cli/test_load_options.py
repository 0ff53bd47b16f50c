"""Hub ids, variants, remembered names and `drop --all`."""

import os
import shutil
import struct
from pathlib import Path

from harness import eventually, failure, keepers, names, report, run, write_model


def load(*arguments):
    return report("load", *arguments, "--device", "host")


def content_of(name, tensor="w"):
    return run("cat", name, tensor).stdout


def reboot(keeper_directory):
    shutil.rmtree(keeper_directory)
    eventually(lambda: not keepers())


def test_a_hub_id_and_its_revisions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    repository = tmp_path / "hf/hub/models--some--model"
    (repository / "refs").mkdir(parents=True)
    for revision, commit in ("main", "a" * 40), ("v2", "b" * 40):
        (repository / "refs" / revision).write_text(commit + "\n")
        write_model(repository / "snapshots" / commit / "model.safetensors", {"w": commit.encode()})
    for options, letter in (
        ([], b"a"),
        (["--revision", "v2"], b"b"),
        (["--revision", "a" * 40], b"a"),
    ):
        assert load("some/model", *options)["name"] == "model"
        assert content_of("model") == letter * 40
    assert "has no revision 'v3'" in failure("load", "some/model", "--revision", "v3")
    shutil.copytree(repository / "refs", repository.with_name("models--some--local") / "refs")
    for absent in "some/other", "some/local":
        assert f"hf download {absent}" in failure("load", absent)
    write_model(tmp_path / "some/model/model.safetensors", {"w": b"folder"})
    assert content_of(load("some/model")["name"]) == b"folder"
    assert "is no Hub id" in failure("load", "some/model", "--revision", "v2")


def test_a_variant_is_taken_wherever_there_is_one(tmp_path):
    for file in "unet/model", "unet/model.fp16", "vae/model":
        write_model(tmp_path / f"p/{file}.safetensors", {"w": file.encode()})
    assert load(tmp_path / "p", "--variant", "fp16")["name"] == "p-fp16"
    assert load(tmp_path / "p")["name"] == "p"
    run("park", "p-fp16")
    found = [
        content_of(*one) for one in [("p-fp16", "unet.w"), ("p-fp16", "vae.w"), ("p", "unet.w")]
    ]
    assert found == [b"unet/model.fp16", b"vae/model", b"unet/model"]
    assert "no weights of the variant 'fp8'" in failure("load", tmp_path / "p", "--variant", "fp8")


def test_a_dtype_that_changes_nothing_shares_the_plain_bundle(command_device, tmp_path):
    path = write_model(tmp_path / "w.safetensors", {"w": ("F32", [2], struct.pack("<2f", 1, -2))})
    options = ["--device", command_device]
    assert report("load", path, "--dtype", "float32", *options)["name"] == "w"
    assert report("load", path, *options)["reused"]
    assert report("load", path, "--dtype", "fp16", *options)["bytes"] == 4
    assert content_of("w-float16") == struct.pack("<2e", 1, -2)
    assert b"is not bfloat16" in run("load", path, "--dtype", "int8", status=2).stderr


def test_a_remembered_name_is_back_parked_after_a_reboot(tmp_path, keeper_directory):
    path = write_model(tmp_path / "w.safetensors", {"w": ("F32", [1], struct.pack("<f", 1))})
    load(path, "--remember", "--name", "kept/ü", "--dtype", "float16")
    load(path, "--remember", "--name", "dropped")
    load(path, "--name", "plain")
    run("drop", "dropped")
    reboot(keeper_directory)
    assert [(one["name"], one["state"]) for one in report("ls")] == [("kept/ü", "parked")]
    assert content_of("kept/ü") == struct.pack("<e", 1)

    reboot(keeper_directory)
    write_model(path, {"w": ("F32", [1], struct.pack("<f", 2))})
    assert content_of("kept/ü") == struct.pack("<e", 2)
    load(write_model(tmp_path / "other.safetensors", {"w": b"other"}), "--name", "kept/ü")
    reboot(keeper_directory)
    assert content_of("kept/ü") == b"other"
    run("drop", "--all")
    reboot(keeper_directory)
    assert names() == []


def test_a_damaged_or_unwritable_memory_of_names(tmp_path, keeper_directory, monkeypatch):
    path = write_model(tmp_path / "w.safetensors", {"w": b"x"})
    for name in "first", "second":
        load(path, "--remember", "--name", name)
    min(Path(os.environ["XDG_STATE_HOME"]).rglob("name-*")).write_bytes(b"damaged")
    reboot(keeper_directory)
    assert len(names()) == 1
    monkeypatch.setenv("XDG_STATE_HOME", str(path))
    assert "is resident, but is not remembered" in failure("load", path, "--remember")


def test_drop_all(tmp_path):
    assert report("drop", "--all") == []
    for name in "ab":
        load(write_model(tmp_path / f"{name}.safetensors", {"w": b"x"}))
    for wrong in ["drop"], ["drop", "a", "--all"]:
        run(*wrong, status=2)
    assert [one["name"] for one in report("drop", "--all")] == ["a", "b"]
    assert names() == []
