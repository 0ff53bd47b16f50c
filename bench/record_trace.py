"""Record the allocations of a transformer's training step, as `vramp bench alloc` replays them.

It needs a GPU, and no download: the model is GPT-2 medium with random weights. The output is one
line of numbers for each phase: first all that is allocated when the step begins, then the step. A
positive number allocates that many bytes; -N frees the Nth allocation, counted from 1.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

BATCH = 8
SEQUENCE = 512


class Trainer:
    def __init__(self) -> None:
        config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16)
        with torch.device("cuda"):
            self.model = transformers.GPT2LMHeadModel(config)
            self.tokens = torch.randint(config.vocab_size, (BATCH, SEQUENCE))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Numbering:
    """Replaces addresses by the order of allocation."""

    def __init__(self) -> None:
        self.count = 0
        self.by_address: dict[int, int] = {}

    def encode(self, events: Iterable[dict[str, Any]]) -> Iterator[int]:
        for event in events:
            if event["action"] == "alloc":
                self.count += 1
                self.by_address[event["addr"]] = self.count
                yield event["size"]
            elif event["action"] == "free_requested":
                yield -self.by_address.pop(event["addr"])


def history() -> list[dict[str, Any]]:
    return list(torch.cuda.memory._snapshot()["device_traces"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()

    torch.cuda.memory._record_memory_history(context=None)
    trainer = Trainer()
    trainer.step()  # Makes the optimizer's state.
    before = history()
    trainer.step()
    step = history()[len(before) :]

    standing = {}
    for event in before:
        if event["action"] == "alloc":
            standing[event["addr"]] = event
        elif event["action"] == "free_requested":
            del standing[event["addr"]]
    numbering = Numbering()
    lines = [" ".join(map(str, numbering.encode(phase))) for phase in (standing.values(), step)]
    arguments.output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
