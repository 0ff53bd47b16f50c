"""More models than fit, as Ray actors or Ray Serve replicas that take turns on each node's GPU.

Give every node Ray's token, which `ray get-auth-token --generate` makes. Start each under vramp,
and then run this script anywhere in the cluster:

    vramp run --each --idle 10m -- ray start --block --head &
    vramp run --each --idle 10m -- ray start --block --address HEAD:6379 &
    python take_turns.py --models-per-gpu 4 --gib 30 [--serve]
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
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


Asks = list[Callable[..., object]]
"""For each model, a function that sends it a request and waits for the answer."""


@contextlib.contextmanager
def actors(model: type, size: int, count: int, share: float) -> Iterator[Asks]:
    actor_class: Any = ray.remote(num_cpus=0, num_gpus=share)(model)
    started = [actor_class.remote(size) for _ in range(count)]
    yield [lambda actor=actor: ray.get(actor.answer.remote()) for actor in started]


@contextlib.contextmanager
def replicas(model: type, size: int, count: int, share: float) -> Iterator[Asks]:
    """It needs `ray[serve]`. Serve's health checks make no CUDA call, so they wake nothing."""
    from ray import serve

    serve.start(proxy_location="Disabled")  # This script calls the replicas by their handles.
    deployment: Any = serve.deployment(ray_actor_options={"num_cpus": 0, "num_gpus": share})(model)
    names = [f"take-turns-{number}" for number in range(count)]
    try:
        started = [serve.run(deployment.bind(size), name=one, route_prefix=None) for one in names]
        yield [lambda handle=handle: handle.answer.remote().result() for handle in started]
    finally:
        for name in names:  # Unlike actors, replicas would outlive this script.
            serve.delete(name)


def take_turns(start: Callable[..., Any], model: type, size: int, models_per_gpu: int) -> None:
    """Ray's fraction of a GPU is only a count of models, so each may use the whole memory."""
    count = models_per_gpu * int(ray.cluster_resources()["GPU"])
    with start(model, size, count, 1 / models_per_gpu) as asks:
        expected = [ask() for ask in asks]
        for number, ask in enumerate(asks):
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
    start = replicas if options.serve else actors
    take_turns(start, Model, options.gib * 2**30, options.models_per_gpu)


if __name__ == "__main__":
    main()
