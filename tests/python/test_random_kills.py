"""Parties that run flat out are killed at random: 1,000 times on the host, and 50 on a GPU."""

import contextlib
import os
import random
import signal
import statistics
import time
from pathlib import Path

import numpy
import pytest

import vramp
from harness import PEER, eventually, gpu_memory_in_use, keepers, names, report
from suspension_harness import open_files_of

CASTS = {
    **{
        style: [(f"writer c {style}", "write"), ("reader c", "read"), ("reader c", "read")]
        for style in ("queue", "latest", "queue-ordered", "latest-ordered")
    },
    "event": [("event e", "record"), ("event e", "follow"), ("event e", "follow")],
    "barrier": [("barrier b 3", "meet")] * 3,
}


class Party:
    def __init__(self, name, start, opening, role):
        self.tally = numpy.from_dlpack(vramp.SharedBuffer.create(name, 2, "U64", "host"))
        self.start = start
        self.lines = f"buffer {name}", opening, f"loop {role}"
        self.restart()

    def restart(self):
        self.program = self.start()
        for line in self.lines:
            self.program.tell(line)

    def kill(self):
        self.program.process.kill()
        assert self.program.process.wait() == -signal.SIGKILL
        self.program.end()

    def counts(self):
        """Its successes, and the deaths that it has heard of."""
        assert self.program.process.poll() is None, "a party has found a fault"
        return self.tally.tolist()


def all_go_on(parties, before, or_hear_of_it):
    """Ten more rounds are more than a ring holds."""

    def has_moved(party, successes, deaths):
        now = party.counts()
        return now[0] >= successes + 10 or (or_hear_of_it and now[1] > deaths)

    pairs = list(zip(parties, before, strict=True))
    eventually(lambda: all(has_moved(party, *counts) for party, counts in pairs), 0.001)


def keepers_files():
    return sorted(open_files_of(keepers()[0]).values())


@pytest.mark.parametrize("cast", CASTS)
def test_random_kills(program, device, cast):
    def start():
        return program(command=(PEER, device), preloaded=False)

    chance, delays = random.Random(cast), []
    # Its keeper's descriptors are counted while this holds it.
    with vramp.SharedEvent.create("anchor"):
        report("top")  # It opens NVML's files now, and not with the first channel.
        held = keepers_files()
        memory = device != "host" and gpu_memory_in_use()
        parties = [Party(f"tally{i}", start, *role) for i, role in enumerate(CASTS[cast])]
        for _ in range(167 if device == "host" else 9):
            all_go_on(parties, [party.counts() for party in parties], False)
            time.sleep(chance.random() / 200)
            victim = chance.choice(parties)
            others = [party for party in parties if party is not victim]
            heard = [party.counts()[1] for party in others]
            killed = time.monotonic()
            victim.kill()
            before = [
                (party.counts()[0], deaths) for party, deaths in zip(others, heard, strict=True)
            ]
            all_go_on(others, before, True)
            delays.append(time.monotonic() - killed)
            victim.restart()
            if device == "host" and chance.random() < 0.3:  # While it joins.
                time.sleep(chance.random() / 500)
                victim.kill()
                victim.restart()
            if chance.random() < 0.03:
                os.kill(keepers()[0], signal.SIGKILL)
                eventually(keepers)
        all_go_on(parties, [party.counts() for party in parties], False)
        for party in parties:
            party.kill()
            party.tally = None
        eventually(lambda: names() == ["anchor"])
        with contextlib.suppress(AssertionError):  # The assertion below lists the files.
            eventually(lambda: len(keepers_files()) <= len(held))
        assert len(keepers_files()) <= len(held), (held, keepers_files())
    assert "vramp-control" not in Path("/proc/self/maps").read_text()
    assert device == "host" or eventually(lambda: gpu_memory_in_use() <= memory)
    print(f"{cast}: noticed in {statistics.median(delays):.3f} s, at most {max(delays):.3f} s")
    assert sum(delay > 1 for delay in delays) <= len(delays) // 100  # A busy machine can stall.
