import os
import random
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

import vramp.torch
from harness import MIB, write_model
from torch_harness import assert_identical, torch_device


def noise(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def save(path, tensors, metadata=None):
    safetensors.torch.save_file(tensors, path, metadata)
    return path


@pytest.fixture
def model(tmp_path):
    tensors = {
        "z": torch.randn(5, 7, 300),
        "odd": noise(3),
        "one": torch.tensor(2),
        "no": noise(0, 4),
    }
    return save(tmp_path / "m.safetensors", tensors, {"format": "pt"})


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_it_answers_as_the_reference_library(model, device):
    place = {"framework": "pt", "device": torch_device(device)}
    with vramp.safe_open(model, **place) as ours, safetensors.safe_open(model, **place) as theirs:
        for question in ("keys", "offset_keys", "metadata"):
            assert getattr(ours, question)() == getattr(theirs, question)()
        assert_identical(ours.get_tensors(), theirs.get_tensors())
        kept = {name: ours.get_tensor(name) for name in theirs.offset_keys()}
        for name in kept:
            one, other = ours.get_slice(name), theirs.get_slice(name)
            assert (one.get_shape(), one.get_dtype()) == (other.get_shape(), other.get_dtype())
            assert_identical({name: one[...]}, {name: other[...]})
    assert_identical(kept, safetensors.torch.load_file(model, place["device"]))
    assert torch.equal(one[...], kept[name])
    with pytest.raises(vramp.Error, match="is closed"):
        ours.get_tensor("z")


def test_each_way_to_open_it(model):
    assert vramp.safe_open(model, "host").get_tensor("one").device == "host"
    assert isinstance(vramp.safe_open(model).get_tensor("one"), vramp.Tensor)
    assert type(vramp.safe_open(model, "np").get_slice("z")[1:3]) is numpy.ndarray
    for arguments in (("cpu",), (torch.device("cpu"),), ("pt", "cpu")):
        assert vramp.torch.safe_open(model, *arguments).get_tensor("one").is_cpu
    with pytest.raises(vramp.Error, match="'flax' is not"):
        vramp.safe_open(model, "flax")


def test_shards_are_one_model(tmp_path):
    write_model(tmp_path / "m-00001-of-00002.safetensors", {"b": b"12"})
    assert vramp.safe_open(tmp_path / "m-00001-of-00002.safetensors").metadata() is None
    write_model(tmp_path / "m-00002-of-00002.safetensors", {"a": b"345"}, {"k": "v"})
    opened = vramp.safe_open(tmp_path)
    assert (opened.keys(), opened.metadata()) == (["a", "b"], {"k": "v"})
    assert opened.get_slice("a")[::2].tobytes() == b"35"


def test_random_slices(model, device):
    chance = random.Random(0)

    def part(extent):
        start, stop = (chance.choice([None, chance.randint(-extent - 2, extent + 2)]) for _ in "ab")
        ranged = slice(start, stop, chance.choice([None, 1, 2, 3, 100]))
        return chance.choice([ranged, ranged, slice(None), chance.randrange(-extent, extent)])

    whole = safetensors.torch.load_file(model, torch_device(device))["z"]
    sliced = vramp.torch.safe_open(model, device).get_slice("z")
    for _ in range(500):
        index = [part(extent) for extent in whole.shape]
        if chance.random() < 0.3:
            start = chance.randint(0, 3)
            index[start : chance.randint(start, 3)] = [...]
        if chance.random() < 0.2:
            index.insert(chance.randint(0, len(index)), None)
        got, wanted = sliced[tuple(index)], whole[tuple(index)]
        assert (got.shape, got.tolist()) == (wanted.shape, wanted.tolist()), index


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_rank_reads_only_its_slice(tmp_path, device, dimension):
    whole = noise(3000, 4100)
    path = save(tmp_path / "m.safetensors", {"w": whole})
    sliced = vramp.torch.safe_open(path, device).get_slice("w")
    assert torch.equal(sliced[:, ::3].cpu(), whole[:, ::3])
    for rank, wanted in enumerate(whole.chunk(4, dimension)):
        own = slice(rank * wanted.shape[dimension], (rank + 1) * wanted.shape[dimension])
        path.read_bytes()  # What is not in the page cache is read by io_uring, and not counted.
        before = bytes_read()
        got = sliced[:, own] if dimension else sliced[own]
        assert wanted.nbytes <= bytes_read() - before < wanted.nbytes * 1.02
        assert torch.equal(got.cpu(), wanted)


def test_bad_slices(model, tmp_path):
    opened = vramp.safe_open(model, "host")
    for index, kind in [
        (5, IndexError),
        ((0, -8), IndexError),
        ((0, 0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (slice(None, None, -1), ValueError),
        ([0, 1], TypeError),
        (True, TypeError),
        (torch.tensor([1]), TypeError),
    ]:
        with pytest.raises(kind, match=r"'z', of shape \[5, 7, 300\]"):
            opened.get_slice("z")[index]
    for ask in (opened.get_tensor, opened.get_slice):
        with pytest.raises(vramp.NotFoundError, match="no tensor named 'y'"):
            ask("y")
    packed = write_model(tmp_path / "p.safetensors", {"w": ("F4", [2, 4], b"abcd")})
    nibbles = vramp.safe_open(packed).get_slice("w")
    assert nibbles[:, 2:].tobytes() == b"bd"
    with pytest.raises(vramp.Error, match="cuts through a byte"):
        nibbles[:, 1:3]


def test_a_file_that_changes_after_opening_is_refused(model):
    opened = vramp.safe_open(model, "host")
    os.utime(model, ns=(0, 0))
    for index in (..., (..., slice(0, 9))):
        with pytest.raises(vramp.Error, match="was written to") as raised:
            opened.get_slice("z")[index]
        assert raised.value.code == "file_changed"


@pytest.fixture
def layers(tmp_path):
    sizes = random.Random(0).choices([0, 1, 1000, 300_000, 2 * MIB, 4 * MIB], k=80)
    tensors = {f"t{number:02}": noise(size) for number, size in enumerate(sizes)}
    return save(tmp_path / "m.safetensors", tensors), tensors


@pytest.mark.parametrize("limit", [16 * MIB, 20 * MIB])
def test_the_iterator_stays_within_its_limit(layers, device, limit):
    path, tensors = layers
    assert sum(tensor.nbytes for tensor in tensors.values()) > 5 * limit
    manager, seen = vramp.Manager(device), []
    with vramp.torch.safe_open(path) as opened:
        in_order = opened.offset_keys()
    before, previous = manager.statistics(), []
    for name, tensor in vramp.torch.iter_weights(path, device, max_bytes=limit):
        now = manager.statistics()  # As it was while this one was read.
        previous[:] = [tensor]
        assert now.live - before.live <= limit
        assert now.reserved - before.reserved <= limit + 4 * MIB
        assert torch.equal(tensor.cpu(), tensors[name])
        seen.append(name)
    assert seen == in_order


def test_kept_tensors_stay_valid(layers, device):
    path, tensors = layers
    weights = enumerate(vramp.torch.iter_weights(path, device, max_bytes=16 * MIB))
    kept = {name: tensor for number, (name, tensor) in weights if number % 3 == 0}
    assert len(kept) == 27
    assert all(torch.equal(tensor.cpu(), tensors[name]) for name, tensor in kept.items())
    assert dict(vramp.iter_weights(path, device)).keys() == tensors.keys()
    with pytest.raises(vramp.Error, match=r"take 16777216 bytes[\s\S]*get_slice"):
        vramp.iter_weights(path, device, max_bytes=16 * MIB - 1)
