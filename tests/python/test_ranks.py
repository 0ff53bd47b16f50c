"""Four ranks under torchrun, on gloo. This file is also their program."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

import vramp.torch
from harness import write_model

RANKS = 4


def outcome_of(path, device, group):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    try:
        weights = vramp.torch.load_file(path, device, group=group)
    except (vramp.Error, TypeError) as error:
        return [type(error).__name__, str(error)]
    read = bytes_read() - before
    expected = {}
    for shard in path.glob("*.safetensors"):
        expected.update(safetensors.torch.load_file(shard))
    same = weights.keys() == expected.keys() and all(
        torch.equal(weights[name].cpu(), tensor) for name, tensor in expected.items()
    )
    return [same, read]


def main(folder, device):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's answer to the death of one.
    dist.init_process_group("gloo")
    rank, world, odd = dist.get_rank(), dist.group.WORLD, dist.new_group([1, 3])
    good = folder / "good"
    outcomes = {
        "tiny": outcome_of(folder / "tiny", device, world),
        "hollow": outcome_of(folder / "hollow", device, world),
        "missing": outcome_of(folder / "absent" if rank == 2 else good, device, world),
        "no path": outcome_of(None if rank == 2 else good, device, world),
        "no device": outcome_of(good, "cuda:99" if rank == 1 else device, world),
        "different": outcome_of(folder / "tiny" if rank == 3 else good, device, world),
        "stale": outcome_of(folder / ("stale" if rank == 1 else "tiny"), device, world),
        "odd": outcome_of(good, device, odd),
        "all": outcome_of(good, device, world),
    }
    if rank == 0:
        dist.broadcast = lambda *_: os._exit(0)
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    outcomes["death"] = outcome_of(good, device, world)
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    os._exit(0)


def test_four_ranks(tmp_path, device):
    (tmp_path / "good").mkdir()
    sizes = [[5_000_001, 3, 0, 70_000], [1, 900_000, *range(200)]]
    for number, of_shard in enumerate(sizes, 1):
        tensors = {f"{number}.{at}": torch.randn(size) for at, size in enumerate(of_shard)}
        shard = tmp_path / f"good/m-0000{number}-of-00002.safetensors"
        safetensors.torch.save_file(tensors, shard)
    total = 4 * sum(map(sum, sizes))
    write_model(tmp_path / "tiny/m.safetensors", {"w": b"abc"})
    write_model(tmp_path / "stale/m.safetensors", {"w": b"abd"})
    write_model(tmp_path / "hollow/m.safetensors", {})
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    search_path = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "lo"}
    environment["VRAMP_READ"] = "buffered"  # /proc/self/io does not count io_uring's reads.
    subprocess.run([*torchrun, __file__, tmp_path, device], env=environment, check=True)

    for rank in range(RANKS):
        got = json.loads((tmp_path / f"{rank}.json").read_text())
        assert got["tiny"][0] is got["hollow"][0] is got["all"][0] is True
        assert total / RANKS * 0.98 < got["all"][1] < total / RANKS * 1.02
        assert got["missing"][0] == "NotFoundError"
        assert "absent" in got["missing"][1]
        assert got["missing"][1].startswith("rank 2 failed: ") == (rank != 2)
        assert "NoneType" in got["no path"][1]
        assert "cuda:99" in got["no device"][1]
        assert "ranks 0 and 3 have different checkpoints" in got["different"][1]
        assert "ranks 0 and 1 have different checkpoints" in got["stale"][1]
        if rank % 2 == 1:
            assert got["odd"][0] is True
            assert total / 2 * 0.98 < got["odd"][1] < total / 2 * 1.02
        else:
            assert "not a member" in got["odd"][1]
        assert rank == 0 or got["death"][0] == "PeerDiedError"


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
