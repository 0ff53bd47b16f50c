"""Starting real inference engines as their users do, and talking to them over HTTP."""

import abc
import contextlib
import functools
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

PROMPT_TOKENS = 16_000
KV_TOKENS = 65_536  # 8 GiB for a Llama of 7 or 8 billion parameters.
KV_BYTES = 8 * 2**30


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=count)


def processes_in(session: int) -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            found += [int(entry.name)] * (os.getsid(int(entry.name)) == session)
    return found


class Server(abc.ABC):
    """One running engine. `prefix` is what its command is started under, such as `vramp run`."""

    unit: ClassVar[str]
    """What `generate` counts."""
    has_cache: ClassVar[bool] = True

    def __init__(
        self, model: str, log: Path, prefix: Sequence[str] = (), options: Sequence[str] = ()
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.log = log
        self.unused_seeds = itertools.count(1)
        with log.open("w") as output:
            command = [*prefix, *self.command(model), *options]
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True
            )
        self.pid = str(self.process.pid)

    @abc.abstractmethod
    def command(self, model: str) -> list[str]: ...

    @abc.abstractmethod
    def answer(self, seed: int = 0) -> Any:
        """The reply to that long prompt, in enough detail to show any changed byte of state."""

    @abc.abstractmethod
    def generate(self, seed: int, tokens: int) -> int:
        """Makes about that much from a short prompt, and returns how many units it made."""

    def prepare_next_answer(self) -> None:  # noqa: B027
        """Call it between two answers to the long prompt that are to be compared."""

    def fill_cache(self) -> None:
        """Replaces all that the KV cache holds with new prompts, as traffic does."""
        for _ in range(KV_TOKENS // PROMPT_TOKENS + 1 if self.has_cache else 0):
            self.answer(next(self.unused_seeds))

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=300) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error}: {error.read()!r:.500}") from None

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + 900
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.request("/health")
                return
            time.sleep(0.02)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-4000:]}")

    def host_bytes(self) -> int:
        """What its processes have in host memory."""
        pages = 0
        for pid in processes_in(self.process.pid):
            with contextlib.suppress(OSError):  # It has ended meanwhile.
                pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    def stop(self) -> None:
        """Returns once all its processes have ended, and so freed the GPU."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        while self.host_bytes() > 0:
            time.sleep(0.02)


class Vllm(Server):
    unit = "tokens"

    def command(self, model: str) -> list[str]:
        # With a size for the cache, the fraction is only what has to be free at the start.
        size = ["--kv-cache-memory-bytes", str(KV_BYTES), "--gpu-memory-utilization", "0.1"]
        return ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(self.port), *size]

    def complete(self, prompt: list[int], tokens: int, **options: int) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return self.request("/v1/completions", body | options)

    def answer(self, seed: int = 0) -> Any:
        reply = self.complete(random_tokens(PROMPT_TOKENS, seed), 1, logprobs=5)
        return reply["choices"][0]["logprobs"]["top_logprobs"]

    def generate(self, seed: int, tokens: int) -> int:
        return int(self.complete(random_tokens(32, seed), tokens)["usage"]["completion_tokens"])


class LlamaCpp(Server):
    unit = "tokens"

    def command(self, model: str) -> list[str]:
        # Its cache of prompts in host memory is off, since that would count as a suspension's.
        size = ["-c", str(KV_TOKENS), "-np", "4", "--cache-ram", "0"]
        return ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(self.port), *size]

    def complete(self, prompt: list[int], tokens: int, **options: object) -> Any:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
        return self.request("/completion", body | options)

    def answer(self, seed: int = 0) -> Any:
        reply = self.complete(random_tokens(PROMPT_TOKENS, seed), 1, n_probs=5)
        return reply["completion_probabilities"]

    def prepare_next_answer(self) -> None:
        """Replaces the cached prompt's last tokens, so that the next answer computes them again.

        For a prompt that is wholly cached, llama.cpp computes one token alone, and that result
        differs from request to request even if nothing happens in between.
        """
        self.complete(random_tokens(PROMPT_TOKENS, 0)[:-32] + list(range(500, 532)), 1)

    def generate(self, seed: int, tokens: int) -> int:
        # Random weights would string the tokens of single bytes into text that is not UTF-8.
        no_bytes = [[token, False] for token in range(3, 259)]
        reply = self.complete(random_tokens(32, seed), tokens, logit_bias=no_bytes)
        return int(reply["tokens_predicted"])


class Diffusers(Server):
    unit = "images"
    has_cache = False

    def command(self, model: str) -> list[str]:
        script = Path(__file__).with_name("diffusers_server.py")
        return [sys.executable, str(script), model, str(self.port)]

    def answer(self, seed: int = 0) -> Any:
        return self.request("/", {"prompt": f"a lighthouse with {seed} windows"})

    @functools.cached_property
    def first_image(self) -> Any:
        return self.answer()

    def generate(self, seed: int, tokens: int) -> int:
        """Its weights are on the GPU only during a request, so every image is checked."""
        if self.first_image != self.answer():
            raise ValueError("the image differs from the first")
        return 1
