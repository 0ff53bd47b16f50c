import pytest
from driver_calls import Peer

from harness import COMMAND


@pytest.fixture
def peer(monkeypatch):
    """Starts a Peer, by default under `vramp run`, which ends with the test."""
    started = []

    def peer(prefix=(COMMAND, "run", "--"), **options):
        monkeypatch.setenv("FAKE_CUDA_JOINS", "1")
        started.append(Peer(*prefix, **options))
        monkeypatch.delenv("FAKE_CUDA_JOINS")
        return started[-1]

    yield peer
    for one in started:
        one.end()
