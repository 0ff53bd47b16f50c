"""Five unmodified servers of 16 GB each take turns in 40 GiB.

python bench/rotation.py [--requests N] [--allocator default expandable async] [--dir FOLDER]

It needs `vramp` on PATH and about 100 GiB of host memory, and uses a keeper of its own.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ALLOCATORS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
PROMPTS = [",".join(map(str, random.Random(seed).sample(range(100_000), 32))) for seed in range(10)]
SERVER = Path(__file__).with_name("llm_server.py")
CLIENTS = 4

MAKE_MODEL = """
import sys, torch, transformers, vramp.torch
config = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, architectures=["LlamaForCausalLM"])
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
config.save_pretrained(sys.argv[1])
vramp.torch.save_file(model.state_dict(), sys.argv[1] + "/model.safetensors", {"format": "pt"})
"""


class Server:
    def __init__(self, model: Path, name: str | None) -> None:
        prefix = ["vramp", "run", "--name", name, "--idle", "30s", "--keep-copy"] if name else []
        command = [*prefix, sys.executable, str(SERVER), str(model)]
        self.name = name
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.port = 0
        self.in_use = threading.Lock()

    def ask(self, prompt: str) -> bytes:
        assert self.process.stdout is not None
        self.port = self.port or int(self.process.stdout.readline())
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/{prompt}", timeout=120) as reply:
            return bytes(reply.read())

    def end(self) -> None:
        self.process.kill()
        self.process.communicate()


def output_of(*arguments: str) -> str:
    return subprocess.run(["vramp", *arguments], capture_output=True, text=True, check=False).stdout


def states() -> dict[str, str]:
    return {
        one["name"]: one["state"] for one in json.loads(output_of("top", "--json"))[0]["holders"]
    }


class Trial:
    def __init__(self, model: Path) -> None:
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            lone = Server(model, None)
            stack.callback(lone.end)
            lone.ask(PROMPTS[0])
            self.afresh = time.perf_counter() - start
            self.expected = {prompt: lone.ask(prompt) for prompt in PROMPTS}
        self.servers = [Server(model, f"server{number}") for number in range(5)]
        self.chance = random.Random(0)

    def timed(self, server: Server, prompt: str) -> float:
        start = time.perf_counter()
        with server.in_use:
            if server.ask(prompt) != self.expected[prompt]:
                raise RuntimeError(f"{server.name} answers otherwise than the lone server")
        return time.perf_counter() - start

    def warm_up(self) -> None:
        with ThreadPoolExecutor(len(self.servers)) as threads:
            list(threads.map(self.timed, self.servers, PROMPTS))
        for server in self.servers:  # So that each has been suspended, and has its copy.
            self.timed(server, PROMPTS[0])

    def uncontended(self) -> list[float]:
        times = []
        for server in [*self.servers, *self.servers[:2]]:
            time.sleep(1)
            now = states()
            if now[str(server.name)] != "asleep" or list(now.values()).count("idle") != 2:
                raise RuntimeError(f"{server.name} was to be asleep beside two idle ones: {now}")
            times.append(self.timed(server, PROMPTS[1]))
        return times

    def kill_one_as_it_wakes(self) -> None:
        now = states()
        victim = next(
            (one for one in self.servers if now.get(str(one.name)) == "asleep"), self.servers[0]
        )
        self.servers = [one for one in self.servers if one is not victim]
        with victim.in_use, contextlib.suppress(OSError):
            threading.Timer(0.5, victim.process.kill).start()
            victim.ask(PROMPTS[0])
        victim.end()

    def contended(self, count: int) -> list[float]:
        def request(number: int) -> float:
            if number == count // 2:
                found = re.search(r"keeper +process (\d+)", output_of("doctor"))
                assert found is not None
                os.kill(int(found[1]), signal.SIGKILL)
            if number == count * 3 // 4:
                self.kill_one_as_it_wakes()
            while True:
                server = self.chance.choice(self.servers)
                try:
                    return self.timed(server, self.chance.choice(PROMPTS))
                except OSError:
                    if server in self.servers:
                        raise

        with ThreadPoolExecutor(CLIENTS) as threads:
            return sorted(threads.map(request, range(count)))


def measure(model: Path, allocator: str, requests: int) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[allocator]
    trial = Trial(model)
    try:
        print(f"{allocator}: afresh, a server answers in {trial.afresh:.2f} s", flush=True)
        trial.warm_up()
        alone = statistics.median(trial.uncontended())
        print(f"  uncontended: {alone:.2f} s, {trial.afresh / alone:.1f}x sooner", flush=True)
        times = trial.contended(requests)
        median, p99 = statistics.median(times), times[len(times) * 99 // 100]
        print(
            f"  {len(times)} answers, all identical; median {median:.2f} s, p99 {p99:.2f} s",
            flush=True,
        )
    finally:
        for server in trial.servers:
            server.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--allocator", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("--dir", default="/var/tmp")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        os.environ.update(VRAMP_DIR=f"{folder}/keeper", HF_HUB_DISABLE_PROGRESS_BARS="1")
        subprocess.run([sys.executable, "-c", MAKE_MODEL, f"{folder}/model"], check=True)
        subprocess.run(["vramp", "budget", "40GiB"], check=True)
        for allocator in options.allocator:
            measure(Path(folder, "model"), allocator, options.requests)


if __name__ == "__main__":
    main()
