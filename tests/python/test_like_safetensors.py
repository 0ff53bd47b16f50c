"""Where vramp replaces safetensors, the same calls give the same results."""

import os
import struct

import numpy
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import vramp.torch
from torch_harness import assert_identical, torch_device

ACCESS_LIST = "system.posix_acl_access"
WHOLE = torch.arange(6 * 5 * 4.0).view(6, 5, 4)


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_file({"w": WHOLE}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def test_the_same_tensors_give_the_same_file(tmp_path):
    types = "bool uint8 int8 int16 float16 bfloat16 int32 float32 complex64 float64 int64"
    types += " uint16 uint32 uint64 float8_e5m2 float8_e4m3fn float8_e8m0fnu float8_e5m2fnuz"
    tensors = {
        f"{letter}{name}": torch.ones(3).to(getattr(torch, name))
        for name in types.split()
        for letter in "zéa"
    }
    vramp.save_file(tensors, tmp_path / "m", {"format": "pt"})
    assert (tmp_path / "m").read_bytes() == safetensors.torch.save(tensors, {"format": "pt"})


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_its_keywords(path, backend):
    vramp.save_file(tensor_dict={"w": WHOLE.numpy()}, filename=path)
    assert torch.equal(vramp.torch.load_file(filename=path, backend=backend)["w"].cpu(), WHOLE)
    assert vramp.load_file(filename=path, backend=backend)["w"].shape == WHOLE.shape
    for framework in ("pt", "np"):
        opened = vramp.safe_open(filename=path, framework=framework, device="cpu", backend=backend)
        assert opened.get_tensor("w").tolist() == WHOLE.tolist()
        with pytest.raises(vramp.Error, match="neither 'mmap' nor 'pread'"):
            vramp.safe_open(path, framework, backend="other")


LISTS = [
    [],
    [4, -6, 4, 1, 2],
    ([[0, 1], [5, 5]], slice(1, None, 2)),
    (1, slice(None), [3, 0]),
    (..., [1]),
    ([0, 3], None, [1, 1], 2),
    (slice(2), [True, False, True, False, False]),
    (WHOLE[..., 0].numpy() % 8 == 0, [0]),
    numpy.array([5, 0]),
    (True, 0),
]


@pytest.mark.parametrize("index", LISTS, ids=range(len(LISTS)))
def test_lists_and_masks_as_indices(path, device, index):
    got = vramp.safe_open(path, "pt", device).get_slice("w")[index]
    assert_identical({"w": got}, {"w": WHOLE.to(torch_device(device))[index]})
    got, wanted = vramp.safe_open(path, "np").get_slice("w")[index], WHOLE.numpy()[index]
    assert (got.shape, got.tolist()) == (wanted.shape, wanted.tolist())


def test_a_wrong_index_is_caught_as_either_librarys_error(path):
    for index in (6, [0, -7], [0.5]):
        with pytest.raises(IndexError, match="tensor 'w'") as raised:
            vramp.safe_open(path, "pt", "cpu").get_slice("w")[index]
        assert isinstance(raised.value, vramp.Error)


def test_the_workers_of_a_data_loader_read_through_one_handle(tmp_path):
    rows = {"small": torch.arange(8), "large": torch.arange(2**20)}
    safetensors.torch.save_file(rows, tmp_path / "m")
    opened = vramp.safe_open(tmp_path / "m", "pt", "cpu")
    opened.get_tensor("large")
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "next")
    os.replace(tmp_path / "next", tmp_path / "m")

    def last_of(name):
        return opened.get_tensor(name)[-1].item(), opened.get_slice(name)[1::2][-1].item()

    loader = torch.utils.data.DataLoader(
        list(rows), None, num_workers=2, collate_fn=last_of, multiprocessing_context="fork"
    )
    assert list(loader) == [(7, 7), (2**20 - 1, 2**20 - 1)]


def test_values_that_memory_does_not_hold_as_they_are(tmp_path):
    spectrum = torch.fft.fft(torch.arange(4.0))
    tensors = {"conj": spectrum.conj(), "neg": spectrum[1:2].conj().imag}
    vramp.save_file({**tensors, "big": numpy.arange(3, dtype=">i4")}, tmp_path / "m")
    saved = safetensors.numpy.load_file(tmp_path / "m")
    assert saved.pop("big").tolist() == [0, 1, 2]
    assert {name: one.tolist() for name, one in saved.items()} == {
        name: one.tolist() for name, one in tensors.items()
    }


@pytest.mark.parametrize(
    ("wrong", "kind", "advice", "mend"),
    [
        (torch.eye(2, 3).T, ValueError, ".contiguous()", torch.Tensor.contiguous),
        (torch.eye(2).to_sparse(), ValueError, ".to_dense()", torch.Tensor.to_dense),
        (numpy.eye(2, 3).T, ValueError, "numpy.ascontiguousarray", numpy.ascontiguousarray),
        (torch.ones(2, device="meta"), RuntimeError, "meta device", lambda _: torch.ones(2)),
        ([1.0], ValueError, "not an array", numpy.array),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_tensor_and_its_advice_works(tmp_path, wrong, kind, advice, mend):
    with pytest.raises(kind, match="cannot save 'culprit'") as raised:
        vramp.save_file({"fine": torch.ones(1), "culprit": wrong}, tmp_path / "m")
    assert (advice in str(raised.value), raised.value.subject) == (True, "culprit")
    vramp.save_file({"culprit": mend(wrong)}, tmp_path / "m")


def test_a_type_that_numpy_lacks_is_named(tmp_path):
    vramp.save_file({"half": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "m")
    with pytest.raises(vramp.Error, match="no type for tensor 'half'"):
        vramp.safe_open(tmp_path / "m", "np").get_tensor("half")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_saving_over_a_file_keeps_who_may_read_it(path):
    entries = [(1, 6, -1), (2, 4, 4243), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    one_reader = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.chown(path, 4241, 4242)
    os.setxattr(path, ACCESS_LIST, one_reader)
    os.setxattr(path, "user.origin", b"training")
    vramp.save_file({}, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (4241, 4242)
    assert os.getxattr(path, ACCESS_LIST) == one_reader
    assert os.getxattr(path, "user.origin") == b"training"

    os.removexattr(path, ACCESS_LIST)
    os.setxattr(path.parent, "system.posix_acl_default", one_reader)
    vramp.save_file({}, path)
    assert ACCESS_LIST not in os.listxattr(path)
