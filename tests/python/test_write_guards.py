"""A write that is not refused ends this process, or its CUDA context."""

import contextlib
import copy
import io
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import vramp.torch
from torch_harness import assert_identical, is_all_in, torch_device

WRITES = [
    "w.add_(1)",
    "w += 1",
    "w /= 2",
    "w[0] = 1",
    "w[0] += 1",
    "w[:, :2].zero_()",
    "w.data.mul_(2)",
    "w.data[0].zero_()",
    "w.data -= 1",
    "w.detach().copy_(w)",
    "w.T.fill_(0)",
    "w.data.real = 0",
    "w.t().view_as(w.t()).clamp_(0, 1)",
    "w.reshape(-1).view(2, -1).chunk(2)[1].zero_()",
    "w.data.unfold(0, 2, 2).zero_()",
    "w.H.tensor_split(2)[0].zero_()",
    "next(iter(w)).zero_()",
    "w.to(w.device).masked_fill_(w > 0, 0)",
    "nn.init.normal_(w)",
    "nn.init.kaiming_uniform_(w)",
    "nn.Parameter(w).zero_()",
    "net.state_dict()['0.bias'].zero_()",
    "net[1].running_mean.zero_()",
    "net[0].reset_parameters()",
    "net.train()(torch.ones(2, 4, device=w.device))",
    "vramp.torch.attach('net')['0.bias'].neg_()",
]


NAMING = {"rename", "refine_names"}  # Documented as not caught.


def make():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).eval()


@pytest.fixture
def reference(tmp_path, device):
    reference = make().to(torch_device(device))
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "net.safetensors")
    vramp.load(tmp_path / "net.safetensors", device)
    return reference


@pytest.fixture
def net(reference):
    net = vramp.torch.assign(make(), "net")
    yield net
    assert_identical(vramp.torch.attach("net"), reference.state_dict())


def rows(net):
    return torch.arange(8.0, device=net[0].weight.device).view(2, 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_in_place_operations(net, mode):
    for write in WRITES:
        with mode(), pytest.raises(vramp.ReadOnlyError, match="copy=True"):
            exec(write, {**globals(), "net": net, "w": net[0].weight})


def views_by_every_method(tensor):
    """Tries each on a few arguments."""
    tries = [(), (0,), (1,), ([1, 1],), (0, 1), (0, 0, 1), (0, 1, 1), (0, (1, 2)), (tensor,)]
    tries += [(tensor.shape,), ([1], [1]), (range(tensor.ndim)[::-1],), (tensor.dtype,), ("cpu",)]
    for name in dir(torch.Tensor):
        if name.startswith("_") or name.endswith("_") or name in ("backward", "module_load"):
            continue
        for arguments in tries:
            with contextlib.suppress(Exception):
                member = getattr(tensor, name)
                result = member(*arguments) if callable(member) else member
                for part in result if isinstance(result, tuple | list) else [result]:
                    if part.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                        yield name, part


@pytest.mark.filterwarnings("ignore")
def test_no_method_gives_an_unguarded_view(tmp_path):
    shapes, dtypes = [(2,), (2, 2), (2, 2, 2)], [torch.float32, torch.complex64]
    tensors = {f"{one}{dtype}": torch.ones(one, dtype=dtype) for one in shapes for dtype in dtypes}
    safetensors.torch.save_file(tensors, tmp_path / "all.safetensors")
    attached = vramp.torch.attach(vramp.load(tmp_path / "all.safetensors", "host"))
    views = [view for one in attached.values() for view in views_by_every_method(one)]
    assert {"imag", "unfold", "dsplit", "H"} <= {name for name, _ in views}
    assert {name for name, view in views if type(view) is torch.Tensor} <= NAMING


def test_load_state_dict(net, reference):
    with pytest.raises(vramp.ReadOnlyError, match=r"load_state_dict, for '0.weight'[\s\S]*copy="):
        net.load_state_dict(make().state_dict())
    with pytest.raises(RuntimeError, match="copy=True"):
        net[0].load_state_dict(make()[0].state_dict())
    net.load_state_dict(reference.state_dict(), assign=True)
    net.load_state_dict(reference.state_dict())
    net.load_state_dict(vramp.torch.attach("net"), assign=True)
    with pytest.raises(vramp.ReadOnlyError):
        net[0].reset_parameters()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_step(net, options):
    net(rows(net)).sum().backward()
    with pytest.raises(vramp.ReadOnlyError, match=r"AdamW.step[\s\S]*copy=True"):
        torch.optim.AdamW(net.parameters(), **options).step()


def test_new_layers_train_beside_frozen_weights(net):
    whole = nn.Sequential(net.requires_grad_(False), nn.Linear(6, 1).to(rows(net).device))
    before = whole[1].bias.item()
    whole(rows(net)).sum().backward()
    torch.optim.SGD(whole.parameters(), lr=1).step()
    assert whole[1].bias.item() == pytest.approx(before - 2)


def test_copies_are_plain_and_writable(net, reference):
    stored = io.BytesIO()
    torch.save(net.state_dict(), stored)
    stored.seek(0)
    w = net[0].weight
    tensors = [w.clone(), w[[0, 1]], w.T.reshape(-1), w * 1, type(w)(w.clone(), False)]
    tensors += [torch.load(stored, weights_only=True)["0.weight"]]
    twin = copy.deepcopy(net)
    assert_identical(twin.state_dict(), reference.state_dict())
    twin.load_state_dict(make().state_dict())
    for parameter in (*twin.parameters(), *net.double().parameters()):
        assert type(parameter) is nn.Parameter
        tensors.append(parameter)
    for tensor in tensors:
        assert type(tensor) in (torch.Tensor, nn.Parameter)
        assert tensor.detach().fill_(3).min() == 3


def test_other_parameters_are_as_they_were(net):
    class Own(nn.Parameter):
        pass

    for w in (nn.Parameter(torch.ones(2, 3)), Own(torch.ones(2, 3))):
        loss = (w * w).sum()
        w.data.mul_(2)  # Unlike detach(), this is hidden from autograd.
        loss.backward()
        torch.optim.SGD([w], lr=1, foreach=False).step()
        assert w.T.tolist() == [[-2, -2]] * 3
        assert {type(view) for view in (w.data, w[0], w.mT)} == {torch.Tensor}
        assert torch.compile(lambda w: w.T + 1, fullgraph=True, backend="eager")(w).max() == -1
    assert nn.LazyLinear(2)(torch.ones(3)).shape == (2,)
    assert nn.Parameter(torch.ones(2).to_sparse()).data.mul_(2).sum() == 4


def test_they_print_as_others_do(net, reference):
    for name, tensor in vramp.torch.attach("net").items():
        plain = reference.state_dict()[name]
        assert repr(tensor).split("(", 1)[1].split() == repr(plain).split("(", 1)[1].split()
    assert f"{net[0].weight[0, 0]:.2f}" == f"{reference[0].weight[0, 0]:.2f}"


def test_distributed_data_parallel(net, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for module in net, copy.deepcopy(net):
            assert torch.equal(
                nn.parallel.DistributedDataParallel(module)(rows(net)), net(rows(net))
            )
    finally:
        distributed.destroy_process_group()


def test_numpy_is_told(net, device):
    array = net[0].weight.detach().numpy(force=True)
    assert array.flags.writeable == (device != "host")


def test_a_forward_pass_runs_none_of_vramps_code(net, reference):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        result = net(rows(net))
    finally:
        sys.setprofile(None)
    assert nn.modules.linear.__file__ in files
    assert [file for file in files if file.startswith(vramp.__path__[0])] == []
    assert type(result) is torch.Tensor
    assert {type(parameter) for parameter in net.parameters()} == {nn.Parameter}
    assert torch.equal(result, reference(rows(net)))


def test_it_compiles_into_one_graph(net, reference):
    def forward(module, x):
        w = module[0].weight
        return module(x) + x @ w.T + w[0].sum() + w.view(-1)[:6] + w.data.mT[0]

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert torch.allclose(compiled(net, rows(net)), forward(reference, rows(net)))
    assert is_all_in(net, "net")
