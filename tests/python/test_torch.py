import pytest
import safetensors.torch
import torch

import vramp.torch
from harness import python, run, write_model
from torch_harness import assert_identical, torch_device

TYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 float8_e5m2 float8_e4m3fn float8_e8m0fnu float8_e5m2fnuz float8_e4m3fnuz "
    "float4_e2m1fn_x2"
)


@pytest.fixture
def model(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(3, 0)}
    tensors["empty8"] = torch.zeros(0, 2, dtype=torch.float8_e4m3fn)
    tensors["scalar8"] = torch.ones((), dtype=torch.float8_e5m2)
    for name in TYPES.split():
        limit = 2 if name == "bool" else 256
        raw = torch.randint(limit, (3, 5, 24), dtype=torch.uint8, generator=generator)
        tensors[name] = raw.view(getattr(torch, name))
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def test_every_type_matches_the_reference_library(model, device):
    expected = safetensors.torch.load_file(model, torch_device(device))
    assert_identical(vramp.torch.load_file(model, torch_device(device)), expected)
    run("load", model, "--device", device)
    assert_identical(vramp.torch.attach("m"), expected)


def test_attach_is_no_copy_unless_asked(model, device):
    run("load", model, "--device", device)
    shared = vramp.torch.attach("m")["int32"]
    assert shared.data_ptr() == vramp.attach("m")["int32"].data_ptr()
    private = vramp.torch.attach("m", copy=True)["int32"]
    private += 1
    assert torch.equal(private, shared + 1)


def test_devices_are_spelt_as_in_torch(model, gpu):
    for spelling in (0, "cuda", "cuda:0", torch.device("cuda")):
        assert vramp.torch.load_file(model, spelling)["scalar"].device == torch.device("cuda:0")
    assert vramp.torch.load_file(model)["scalar"].is_cuda
    assert vramp.torch.load_file(model, torch.device("cpu"))["scalar"].is_cpu


def test_memory_outlives_the_kernels_that_were_queued_on_it(tmp_path, gpu):
    safetensors.torch.save_file({"w": torch.ones(4096, 4096)}, tmp_path / "m.safetensors")
    w = vramp.torch.load_file(tmp_path / "m.safetensors")["w"]
    products = [(w @ w).min() for _ in range(50)]
    del w
    assert torch.stack(products).tolist() == [4096] * 50


def test_a_write_to_attached_gpu_memory_harms_only_the_writer(model, gpu):
    run("load", model, "--device", "cuda")
    script = """
import torch, vramp.torch
w = vramp.torch.attach("m")["scalar"]
print(w.item())
try:
    print(torch.add(w, 1, out=w).item())
except RuntimeError as error:
    print("CUDA error" in str(error))
"""
    assert python(script) == "1.5\nTrue\n"
    assert vramp.torch.attach("m")["scalar"].item() == 1.5


def test_a_type_that_torch_lacks_is_named(tmp_path):
    path = write_model(tmp_path / "m.safetensors", {"six": ("F6_E2M3", [4], b"abc")})
    with pytest.raises(vramp.Error, match="'six', F6_E2M3"):
        vramp.torch.load_file(path, "cpu")
    assert vramp.load_file(path, "host")["six"].raw().tobytes() == b"abc"
