import collections
import functools
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import vramp.torch
from torch_harness import assert_identical, is_all_in, ties, torch_device


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(2.0, device="cpu"), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens))) * self.scale


@pytest.fixture
def load(tmp_path, device):
    def load(weights):
        safetensors.torch.save_file(weights, tmp_path / "net.safetensors")
        vramp.load(tmp_path / "net.safetensors", device)

    return load


def without(weights, *names):
    return {name: tensor for name, tensor in weights.items() if name not in names}


@pytest.mark.parametrize("start", ["meta", "cpu"])
@pytest.mark.parametrize("left_out", ["head.weight", "embed.weight"])
def test_ties_and_buffers(load, device, start, left_out):
    reference = Net().eval()
    load(without(reference.state_dict(), left_out))
    with torch.device(start):
        net = Net().eval()
    net.head.bias.requires_grad_(False)
    assert vramp.torch.assign(net, "net") is net
    assert is_all_in(net, "net")
    assert ties(net) == ties(reference)
    assert [one.requires_grad for one in net.parameters()] == [True, True, True, False]
    tokens = torch.arange(10, device=torch_device(device))
    assert torch.equal(net(tokens), reference.to(tokens.device)(tokens))


def test_renamed_converted_and_copied(load, device):
    reference = Net().to(torch_device(device))
    load({f"old.{name}": tensor.clone() for name, tensor in reference.state_dict().items()})
    options = {"rename": lambda name: name.removeprefix("old.")}
    copied = vramp.torch.assign(Net(), "net", copy=True, **options)
    copied.load_state_dict(Net().state_dict())
    assert b"vramp" not in pickle.dumps(copied)
    net = vramp.torch.assign(Net(), "net", dtype=torch.float16, **options)
    assert_identical(net.state_dict(), reference.half().state_dict())
    assert ties(net) == ties(copied) == ties(reference)


def test_what_does_not_match_is_named_and_changes_nothing(load):
    def refusal(net, **options):
        before = [id(tensor) for tensor in net.state_dict(keep_vars=True).values()]
        with pytest.raises(vramp.Error) as raised:
            vramp.torch.assign(net, "net", **options)
        assert [id(tensor) for tensor in net.state_dict(keep_vars=True).values()] == before
        return str(raised.value)

    good = without(Net().state_dict(), "head.weight")
    load({**without(good, "head.bias"), "spare": torch.ones(1)})
    assert "lacks 'head.bias'; the module has no place for 'spare'" in refusal(Net())
    assert "'embed.weight' ([10, 8] in the bundle, [10, 4] in" in refusal(Net(4), strict=False)
    assert "the name 'x'" in refusal(Net(), rename=lambda _: "x")
    with pytest.warns(match="for none of"):
        vramp.torch.assign(Net(), "net", rename="x.{}".format, strict=False)
    with torch.device("meta"):
        hollow = Net()
    hollow.scale = hollow.scale.to("meta")
    assert "lacks 'head.bias'" in refusal(hollow, strict=False)
    assert "meta device: 'scale'" in refusal(hollow)
    net = Net()
    bias = net.head.bias.tolist()
    assert vramp.torch.assign(net, "net", strict=False).head.bias.tolist() == bias

    load({**good, "head.weight": torch.ones(10, 8), "head.bias": torch.arange(10)})
    with pytest.warns(match="different values for embed.weight = head.weight"):
        vramp.torch.assign(net, "net")
    reference = Net()
    reference.load_state_dict(vramp.torch.attach("net"))
    assert_identical(net.cpu().state_dict(), reference.state_dict())


def test_what_a_forward_pass_writes_is_private(load, device):
    def make():
        return nn.Sequential(
            nn.Embedding(10, 4, max_norm=0.1),
            nn.InstanceNorm1d(4, track_running_stats=True),
            nn.BatchNorm1d(4),
        )

    reference = make()
    load(without(reference.state_dict(), "2.num_batches_tracked"))
    net = vramp.torch.assign(make(), "net")
    tokens = torch.arange(8, device=torch_device(device)).view(2, 4)
    assert torch.equal(net(tokens), reference.to(tokens.device)(tokens))
    assert_identical(net.state_dict(), reference.state_dict())


def test_a_recurrent_layer(load, device):
    reference = nn.LSTM(4, 4)
    load(reference.state_dict())
    steps = torch.randn(3, 4, device=torch_device(device))
    net = vramp.torch.assign(nn.LSTM(4, 4), "net")
    assert torch.equal(net(steps)[0], reference.to(steps.device)(steps)[0])


class Helper:
    def __init__(self, table):
        self.table = table


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: table,
        lambda table: {"deep": [(table,)]},
        Helper,
        lambda table: collections.deque([table]),
        lambda table: functools.partial(torch.matmul, table),
        lambda table: lambda given: given @ table,
        lambda _: [nn.Linear(2, 2)],
    ],
)
def test_a_plain_attribute_on_meta_is_refused(load, hold):
    load(nn.Sequential(nn.Linear(2, 2)).state_dict())
    with torch.device("meta"):
        net = nn.Sequential(nn.Linear(2, 2))
        net[0].table = hold(torch.ones(2, 2))
    with pytest.raises(vramp.Error, match=r"meta device: '0\.table'"):
        vramp.torch.assign(net, "net")
    assert net[0].weight.is_meta


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["same", "newer"]
)
def test_a_checkpoint_with_the_old_weight_norm(load, device, norm):
    reference = nn.utils.weight_norm(nn.Linear(4, 4))
    load(reference.state_dict())
    with torch.device("meta"):
        net = norm(nn.Linear(4, 4))
    given = torch.ones(4, device=torch_device(device))
    assert torch.equal(vramp.torch.assign(net, "net")(given), reference.to(given.device)(given))


def test_what_a_modules_own_loading_mends(load):
    class Resizing(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(0.0))
            self.register_buffer("table", torch.zeros(0))

        def _load_from_state_dict(self, weights, prefix, *rest):
            del weights[prefix + "obsolete"]
            self.table = torch.empty_like(weights[prefix + "table"])
            super()._load_from_state_dict(weights, prefix, *rest)

    load({"scale": torch.tensor([2.0]), "table": torch.arange(3.0), "obsolete": torch.ones(1)})
    net = vramp.torch.assign(Resizing(), "net")
    assert (net.scale.tolist(), net.table.tolist()) == (2.0, [0.0, 1.0, 2.0])


@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_a_second_reference_follows_its_weight(load, start):
    load(nn.Linear(2, 2).state_dict())
    with torch.device(start):
        whole = nn.Sequential(net := nn.Linear(2, 2), nn.Linear(2, 2))
    net.others = [net.weight, Helper(net.bias), whole]
    vramp.torch.assign(net, "net")
    assert (net.others[0] is net.weight, net.others[1].table is net.bias) == (True, True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["lazy", "scripted", "swapping"])
def test_a_refusal_is_undone_in_every_kind_of_module(load, device, monkeypatch, kind):
    reference = nn.Linear(2, 2)
    load({**reference.state_dict(), "spare": torch.ones(1)})
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", kind == "swapping")
    net = nn.LazyLinear(2) if kind == "lazy" else nn.Linear(2, 2)
    net = torch.jit.script(net) if kind == "scripted" else net
    before = repr(net.weight)
    with pytest.raises(vramp.Error, match="no place for 'spare'"):
        vramp.torch.assign(net, "net")
    assert repr(net.weight) == before
    given = torch.ones(2, device=torch_device(device))
    vramp.torch.assign(net, "net", strict=False)
    assert torch.equal(net(given), reference.to(given.device)(given))
