import torch

import vramp
from vramp._torch.guard import is_read_only


def torch_device(device):
    return "cpu" if device == "host" else device


def assert_identical(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, wanted in expected.items():
        got = tensors[name]
        assert (got.dtype, got.shape, got.device) == (wanted.dtype, wanted.shape, wanted.device)
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (got, wanted))), name


def is_all_in(module, bundle):
    """Whether all that the module would save is the bundle's own memory."""
    attached = {tensor.data_ptr() for tensor in vramp.attach(bundle).values()}
    return all(tensor.data_ptr() in attached for tensor in module.state_dict().values())


def shared_part(module):
    """Of the bytes of its parameters, how much is resident memory; 1 if it has none."""
    sizes = [(one.nbytes, is_read_only(one)) for one in module.parameters()]
    return (
        sum(size for size, shared in sizes if shared) / sum(size for size, _ in sizes)
        if sizes
        else 1
    )


def ties(module):
    by_tensor = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        by_tensor.setdefault(id(parameter), []).append(name)
    return sorted(by_tensor.values())


def assert_same_model(model, reference):
    assert type(model) is type(reference)
    assert_identical(model.state_dict(), reference.state_dict())
    assert_identical(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert ties(model) == ties(reference)
    assert not model.training
    assert model.config.to_diff_dict() == reference.config.to_diff_dict()
    assert not model.can_generate() or model.generation_config == reference.generation_config
