"""More models than fit, as Ray actors or Ray Serve replicas that take turns on each node's GPU.

Give every node Ray's token, which `ray get-auth-token --generate` makes. Start each under vramp,
and then run this script anywhere in the cluster:

    vramp run --each --idle 10m -- ray start --head
    vramp run --each --idle 10m -- ray start --address HEAD:6379
    python take_turns.py --models-per-gpu 4 --gib 30 [--serve]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import ray


class Model:
    """A stack of random matrices. Nothing in it knows of vramp."""

    def __init__(self, size: int) -> None:
        import torch

        torch.manual_seed(0)
        self.layers = torch.randn(size // 2**25, 4096, 4096, dtype=torch.bfloat16, device="cuda")

    def answer(self) -> float:
        values = self.layers[0, 0]
        for layer in self.layers:
            values = layer @ values / 64
        return float(values.float().sum())


Ask = Callable[[], object]
"""Sends one model a request, and waits for its answer."""


def start_actor(model: type, size: int, share: float, _number: int) -> Ask:
    actor_class: Any = ray.remote(num_cpus=0, num_gpus=share)(model)
    actor = actor_class.remote(size)
    return lambda: ray.get(actor.answer.remote())


def start_replica(model: type, size: int, share: float, number: int) -> Ask:
    """It needs `ray[serve]`. Serve's health checks make no CUDA call, so they wake nothing."""
    from ray import serve

    serve.start(proxy_location="Disabled")  # This script calls the replicas by their handles.
    options = {"num_cpus": 0, "num_gpus": share}
    deployment: Any = serve.deployment(ray_actor_options=options)(model)
    handle = serve.run(deployment.bind(size), name=f"model{number}", route_prefix=None)
    return lambda: handle.answer.remote().result()


def take_turns(
    start: Callable[[type, int, float, int], Ask], model: type, size: int, models_per_gpu: int
) -> None:
    """Ray's fraction of a GPU is only a count of models, so each may use the whole memory."""
    count = models_per_gpu * int(ray.cluster_resources()["GPU"])
    models = [start(model, size, 1 / models_per_gpu, number) for number in range(count)]
    expected = [ask() for ask in models]
    for number, ask in enumerate(models):
        began = time.perf_counter()
        if ask() != expected[number]:
            raise RuntimeError(f"model {number} has changed its answer")
        print(f"model {number} answered in {time.perf_counter() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models-per-gpu", type=int, default=4)
    parser.add_argument("--gib", type=int, default=30, help="of each model")
    parser.add_argument("--serve", action="store_true", help="use Ray Serve, not plain actors")
    options = parser.parse_args()
    ray.init(address="auto")
    start = start_replica if options.serve else start_actor
    take_turns(start, Model, options.gib * 2**30, options.models_per_gpu)


if __name__ == "__main__":
    main()
