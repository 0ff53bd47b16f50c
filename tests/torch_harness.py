import torch


def torch_device(device):
    return "cpu" if device == "host" else device


def assert_identical(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, wanted in expected.items():
        got = tensors[name]
        assert (got.dtype, got.shape, got.device) == (wanted.dtype, wanted.shape, wanted.device)
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (got, wanted))), name
