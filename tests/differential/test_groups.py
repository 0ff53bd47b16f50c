"""Processes that share memory by themselves are suspended together, and share it afterwards."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import rank as rank_module
from driver_calls import ATTRIBUTES
from rank import WAYS, connect

from harness import COMMAND, GIB, MIB, eventually, failure, report, run, start
from suspension_harness import STEPS, Agent, decisions, open_files_of, states

ORDINAL = ATTRIBUTES["ordinal"]


@pytest.fixture
def rank(peer, monkeypatch):
    monkeypatch.setenv("VRAMP_COMPRESS", "off")  # The fake takes a second for 100 MiB.

    def rank(*options, under_vramp=True):
        prefix = (COMMAND, "run", *options, "--") if under_vramp else ()
        started = peer(prefix, script=rank_module.__file__)
        started.rounds()  # It has its mailbox once it answers.
        return started

    return rank


class Link:
    """One buffer of two ranks, which begins with four bytes of 7."""

    def __init__(self, exporter, importer, way="virtual", size=2 * MIB):
        self.exporter, self.importer, self.byte = exporter, importer, 7
        self.own, self.others = connect(exporter, importer, way, size)
        exporter.fill(self.own, self.byte, 4)

    def check(self):
        """Both have the last bytes, and each sees what the other writes next."""
        ends = [(self.exporter, self.own), (self.importer, self.others)]
        for writer, address in ends:
            assert [end.read(at) for end, at in ends] == [[self.byte] * 4] * 2
            self.byte = self.byte % 250 + 1
            writer.fill(address, self.byte, 4)

    def start_collectives(self):
        first, second = 64, 128
        self.exporter.start_collectives(self.own + first, self.own + second, 50)
        self.importer.start_collectives(self.others + second, self.others + first, 3)

    def await_progress(self):
        seen = self.importer.rounds()
        eventually(lambda: self.importer.rounds() > seen + 100)


def ring_of(ranks, way):
    return [Link(one, ranks[(i + 1) % len(ranks)], way) for i, one in enumerate(ranks)]


def cycle(cuda, *options):
    suspended = report("suspend", cuda.pid, *options)
    run("resume", cuda.pid)
    return suspended


def state_of(cuda):
    return report("state", cuda.pid)["state"]


def open_files(cuda):
    return list(open_files_of(cuda.pid).values())


def resident_bytes(cuda):
    return int(Path(f"/proc/{cuda.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def agent_of(cuda):
    return Agent(SimpleNamespace(open_files=lambda: open_files_of(cuda.pid)))


def pieces_on_fake_gpus(*ranks):
    return sum("fake-gpu" in file for cuda in ranks for file in open_files(cuda))


@pytest.mark.parametrize("way", WAYS)
def test_separate_commands_are_one_group(driver, rank, way):
    exporter, importer = rank(), rank()
    link = Link(exporter, importer, way)
    suspended = report("suspend", importer.pid)
    assert suspended["pids"] == sorted([int(exporter.pid), int(importer.pid)])
    assert suspended["notes"] == []
    assert state_of(exporter) == "checkpointed"
    assert pieces_on_fake_gpus(exporter, importer) == 0
    run("resume", exporter.pid)
    link.check()


def test_shared_bytes_are_stored_once_and_only_while_needed(fake, rank):
    exporter, *importers = rank(), rank(), rank()
    own = exporter.buffer("virtual", 32 * MIB)
    exporter.fill(own, 5, 24 * MIB)
    for one in importers:
        one.receive("virtual", exporter.send(own, "virtual", one.pid), 32 * MIB)
    [table] = [at for at, file in open_files_of(exporter.pid).items() if "vramp-shares" in file]
    suspended = report("suspend", exporter.pid)
    assert suspended["bytes"] - suspended["driver_bytes"] == 32 * MIB
    assert table.stat().st_blocks * 512 // MIB == 24
    assert report("resume", exporter.pid)["bytes"] == suspended["bytes"]
    assert table.stat().st_blocks * 512 < MIB


@pytest.mark.parametrize(
    ("way", "are_peers"), [("virtual", True), ("legacy", True), ("host", False)]
)
def test_four_ranks_on_four_gpus(fake, rank, monkeypatch, way, are_peers):
    monkeypatch.setenv("FAKE_CUDA_GPUS", "4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if are_peers:
        monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    ranks = [rank() for _ in range(4)]
    for ordinal, one in enumerate(ranks):
        one.move_to(ordinal)
    links = ring_of(ranks, way)
    for one in ranks[:2]:
        assert len(cycle(one)["pids"]) == 4
        for link in links:
            link.check()
    for link in links[::2]:
        link.start_collectives()
    links[0].await_progress()
    cycle(ranks[0])
    links[2].await_progress()
    if way == "virtual":
        assert [link.importer.attribute(link.others, ORDINAL) for link in links] == [0, 1, 2, 3]


def test_ranks_may_number_their_gpus_differently(fake, rank, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    exporter = rank()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    link = Link(exporter, rank())
    exporter.end()
    cycle(link.importer)
    assert link.importer.read(link.others) == [7] * 4
    assert link.importer.attribute(link.others, ORDINAL) == 1


def test_peer_access_is_enabled_again(fake, rank, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    cuda = rank()
    owner = cuda.evaluate("cuda.context")
    cuda.move_to(1)
    cuda.must("cuCtxEnablePeerAccess", owner, 0)
    cycle(cuda)
    cuda.must("cuCtxDisablePeerAccess", owner)
    cycle(cuda)
    cuda.must("cuCtxEnablePeerAccess", owner, 0)


def test_the_cpu_keeps_shared_host_memory_during_a_suspension(driver, rank):
    link = Link(rank(), rank(), "host")
    run("suspend", link.exporter.pid)
    assert link.importer.read_by_cpu(link.others) == [7] * 4
    link.importer.write_by_cpu(link.others, 9)
    assert link.exporter.read_by_cpu(link.own) == [9] * 4
    run("resume", link.exporter.pid)
    link.byte = 9
    link.check()
    assert link.exporter.read_by_cpu(link.own) == [link.byte] * 4


@pytest.mark.parametrize("way", ["virtual", "legacy"])
def test_memory_outlives_its_exporters_free(driver, rank, way):
    exporter, first, second = rank(), rank(), rank()
    own = exporter.buffer(way)
    exporter.fill(own, 3, 4)
    at = [one.receive(way, exporter.send(own, way, one.pid)) for one in (first, second)]
    cycle(exporter)
    exporter.drop(own, way)
    assert cycle(exporter)["pids"] == [int(exporter.pid)]
    assert len(cycle(first)["pids"]) == 2
    first.fill(at[0], 4, 2)
    assert second.read(at[1]) == [4, 4, 3, 3]


def test_a_descriptor_that_is_kept_holds_no_memory_and_still_works(driver, rank):
    exporter, first, late = rank(), rank(), rank()
    own = exporter.buffer("virtual")
    descriptor = exporter.export(own)
    exporter.send_descriptor(descriptor, first.pid)
    first.receive("virtual")
    run("suspend", exporter.pid)
    assert pieces_on_fake_gpus(exporter, first) == 0
    run("resume", exporter.pid)
    exporter.send_descriptor(descriptor, late.pid)
    at = late.receive("virtual")
    exporter.fill(own, 8, 4)
    assert late.read(at) == [8] * 4


def test_host_memory_that_a_thread_could_touch_is_refused_without_nccl(driver, rank):
    cuda = rank()
    cuda.buffer("host")
    cuda.evaluate("cuda.nccl.close()")
    assert "host memory from cuMemCreate" in failure("suspend", cuda.pid)
    cycle(cuda, "--keep-context")


def test_nccls_ranks_on_one_gpu_have_to_keep_their_contexts(driver, rank, monkeypatch):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    link = Link(rank(), rank())
    cycle(link.exporter)
    link.importer.listen_as_nccl()
    said = failure("suspend", link.exporter.pid)
    assert ("several ranks on one GPU" in said, "--keep-context" in said) == (True, True)
    cycle(link.exporter, "--keep-context")
    link.check()


@pytest.mark.parametrize("is_freed", [False, True])
def test_an_importer_that_vramp_has_not_seen_holds_up_every_member(fake, rank, is_freed):
    link = Link(rank("--idle", "100ms", "--keep-context"), rank("--idle", "100ms"))
    unseen = rank(under_vramp=is_freed)
    link.exporter.send(link.own, "virtual", unseen.pid)
    if is_freed:
        link.exporter.drop(link.own, "virtual")
    at = unseen.receive("virtual")
    assert "an exported descriptor" in failure("suspend", link.importer.pid)
    log = Path(os.environ["VRAMP_DIR"], "keeper.log")
    eventually(lambda: f"({link.importer.pid}) cannot be suspended" in log.read_text())
    link.importer.fill(link.others, 9, 4)
    assert unseen.read(at) == [9] * 4


def test_those_that_were_suspended_together_are_resumed_together(fake, rank):
    first, middle, last = rank(), rank(), rank()
    links = [Link(first, middle), Link(last, middle)]
    run("suspend", first.pid)
    middle.end()
    assert len(report("resume", first.pid)["pids"]) == 2
    assert last.read(links[1].own) == [7] * 4
    assert cycle(first)["pids"] == [int(first.pid)]


def test_a_process_that_joins_during_the_drain_ends_the_suspension_at_once(fake, rank):
    link, newcomer = Link(rank(), rank(), "legacy"), rank()
    handle = link.exporter.ipc_handle(link.own)
    link.importer.occupy(0, 2)
    suspension = start("suspend", link.exporter.pid)
    eventually(lambda: state_of(link.exporter) == "locked")
    newcomer.receive("legacy", handle)
    assert b"has just begun to share" in suspension.communicate(timeout=30)[1]
    assert len(cycle(newcomer)["pids"]) == 3


@pytest.mark.parametrize("step", ["lock", "checkpoint", "restore"])
def test_no_command_hangs_when_a_rank_is_killed_under_it(fake, rank, step):
    ranks = [rank() for _ in range(3)]
    links = ring_of(ranks, "legacy")
    if step == "restore":
        run("suspend", ranks[0].pid)
    command = start("resume" if step == "restore" else "suspend", ranks[0].pid)
    eventually(lambda: step in fake.steps(), pause=0.0002)
    ranks[0].end()
    command.communicate(timeout=30)
    run("resume", ranks[1].pid, timeout=30)
    assert ranks[1].read(links[0].others) == [7] * 4
    links[1].check()


def test_a_process_may_import_its_own_memory(driver, rank):
    cuda = rank()
    link = Link(cuda, cuda)
    cuda.listen_as_nccl()
    cycle(cuda)
    link.check()


@pytest.mark.parametrize("way", ["virtual", "legacy"])
def test_cycles_between_collectives_leak_nothing(driver, rank, way, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    ranks = rank(), rank()
    ranks[1].move_to(1 if driver else 0)
    link = Link(*ranks, way)
    link.start_collectives()
    counts, sizes = [], []
    # On one real GPU these kernels wait for each other, so each has to stay preemptible.
    options = [] if driver else ["--keep-context"]
    for _ in range(12 if driver else 100):
        link.await_progress()
        run("suspend", link.exporter.pid, "--timeout", "20s", *options)
        counts.append([len(open_files(end)) for end in (link.exporter, link.importer)])
        sizes.append(resident_bytes(link.exporter) + resident_bytes(link.importer))
        run("resume", link.exporter.pid)
    link.await_progress()
    # A member may not have closed the command's connection yet.
    assert all(min(one[i] for one in counts[-3:]) <= counts[1][i] + 2 for i in (0, 1)), counts
    assert min(sizes[-3:]) - max(sizes[:3]) < len(sizes) * MIB // 2  # The buffer has 2 MiB.


def test_a_collective_that_never_ends_times_out_and_all_run_on(fake, rank):
    link = Link(rank(), rank())
    link.exporter.launch("meet", 0, link.own + 64, link.own + 128, 1)
    assert "timed out" in failure("suspend", link.exporter.pid, "--timeout", "300ms")
    link.importer.launch("meet", 0, link.others + 128, link.others + 64, 1)
    link.check()
    cycle(link.exporter)


@pytest.mark.parametrize("victim", ["exporter", "importer"])
@pytest.mark.parametrize("last", ["close", "drain", "save", "evacuate", "checkpoint", "restore"])
def test_a_rank_that_is_killed_after_a_step(fake, rank, victim, last):
    link = Link(rank(), rank())
    agents = [agent_of(end) for end in (link.exporter, link.importer)]
    steps = [step for step in STEPS[1 : STEPS.index(last) + 1] if step != "save_and_evacuate"]
    for step in steps:
        for agent in agents:
            agent.take(step)
    getattr(link, victim).end()
    for agent in agents:
        agent.socket.close()
    other, at = (link.importer, link.others) if victim == "exporter" else (link.exporter, link.own)
    run("resume", other.pid, timeout=30)
    assert other.read(at) == [7] * 4
    cycle(other)
    assert other.read(at) == [7] * 4


def test_an_owner_that_dies_in_a_wake_is_replaced(fake, rank):
    exporter, first, second = rank(), rank(), rank()
    own = exporter.buffer("virtual")
    exporter.fill(own, 3, 4)
    at = [one.receive("virtual", exporter.send(own, "virtual", one.pid)) for one in (first, second)]
    run("suspend", exporter.pid)
    agents = [agent_of(one) for one in (exporter, first)]
    for agent in agents:
        agent.take("claim", "restore")
        agent.send("wake")
    eventually(lambda: pieces_on_fake_gpus(first) > 0)
    exporter.end()
    with (last := agent_of(second)).socket, agents[0].socket, agents[1].socket:
        last.take("claim", "restore", "wake", "release")
        assert not agents[1].failed()
    first.fill(at[0], 4, 2)
    assert second.read(at[1]) == [4, 4, 3, 3]


def test_a_failed_suspension_takes_all_ranks_back(fake, rank):
    link = Link(rank(), rank())
    fake.add(max(link.exporter.pid, link.importer.pid, key=int), trait="managed")
    assert "cannot suspend" in failure("suspend", link.exporter.pid)
    assert [state_of(link.exporter), state_of(link.importer)] == ["running"] * 2
    link.check()


def test_a_peer_outside_vramp_run_allows_only_keeping_the_context(driver, rank):
    for link, remedy in [
        (Link(inside := rank(), rank(under_vramp=False)), "Start its importer with `vramp run`"),
        (Link(rank(under_vramp=False), other := rank()), "Start its exporter with `vramp run`"),
    ]:
        cuda = inside if link.exporter is inside else other
        message = failure("suspend", cuda.pid)
        assert remedy in message
        assert "With --keep-context it can be suspended" in message
        run("suspend", cuda.pid, "--keep-context")
        assert remedy in failure("suspend", cuda.pid)
        run("resume", cuda.pid)
        link.check()


def test_what_the_driver_cannot_restore_is_refused_with_a_remedy(fake, rank):
    multicast = rank()
    multicast.evaluate("cuda.make('cuMulticastCreate', integers(1))")
    assert "set NCCL_NVLS_ENABLE=0" in failure("suspend", multicast.pid)
    assert fake.steps() == []
    cycle(multicast, "--keep-context")


def test_the_driver_alone_never_gets_a_rank(fake, rank):
    outside = rank(under_vramp=False)
    outside.listen_as_nccl()
    assert "uses NCCL" in failure("suspend", outside.pid)
    link = Link(rank(), rank())
    fake.add(link.importer.pid, state=1)
    assert "memory that it shares with another process" in failure("suspend", link.exporter.pid)
    assert fake.steps() == []


@pytest.mark.parametrize("way", WAYS)
def test_a_call_in_any_rank_wakes_all(driver, rank, way):
    link = Link(rank("--name", "a", "--idle", "300ms"), rank("--name", "b", "--idle", "300ms"), way)
    for caller, at in (link.importer, link.others), (link.exporter, link.own):
        eventually(lambda: not pieces_on_fake_gpus(link.exporter, link.importer))
        eventually(lambda: [states()[name] for name in "ab"] == ["asleep"] * 2)
        resumes = decisions().get("resume", 0)
        assert caller.read(at) == [link.byte] * 4
        assert decisions()["resume"] >= resumes + 2
        link.check()


def test_a_rank_wakes_another_that_its_keeper_does_not_know(fake, rank, monkeypatch):
    exporter = rank("--idle", "200ms")
    monkeypatch.setenv("VRAMP_DIR", os.environ["VRAMP_DIR"] + "/other")
    link = Link(exporter, rank("--idle", "200ms"))
    eventually(lambda: fake.states(link.exporter.pid, link.importer.pid) == [2, 2])
    link.check()


def test_two_groups_on_two_gpus_never_hold_one_each(fake, rank, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    fake.set_free(4 * GIB)
    for device in "cuda:0", "cuda:1":
        run("budget", "150MiB", "--device", device)
    links = []
    for _ in range(2):
        first, second = rank("--idle", "1h"), rank("--idle", "1h")
        second.move_to(1)
        for one in first, second:
            one.make("cuMemAlloc", 90 * MIB)
        links.append(Link(first, second))
    for _ in range(2):
        callers = [(links[0].exporter, links[0].own), (links[1].importer, links[1].others)]
        with ThreadPoolExecutor() as pool:
            answers = pool.map(lambda caller: caller[0].read(caller[1]), callers, timeout=40)
            assert list(answers) == [[link.byte] * 4 for link in links]
        for link in links:
            link.check()
    assert decisions()["suspend_for_room"] >= 4


def test_a_group_takes_no_room_until_all_of_its_gpus_have_some(fake, rank, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_PEERS", "1")
    run("budget", "150MiB", "--device", "cuda:1")
    first, second = rank("--name", "a", "--idle", "300ms"), rank("--name", "b", "--idle", "300ms")
    second.move_to(1)
    second.make("cuMemAlloc", 90 * MIB)
    link = Link(first, second)
    eventually(lambda: fake.states(first.pid, second.pid) == [2, 2])
    rival = rank()
    rival.move_to(1)
    block = rival.make("cuMemAlloc", 90 * MIB)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(first.read, link.own)
        eventually(lambda: states()["b"] == "waiting")
        seen = states()["a"], fake.states(first.pid)
        rival.must("cuMemFree", block)
        assert answer.result() == [7] * 4
    assert seen == ("waiting", [2])


@pytest.mark.parametrize("lack", [10, 50, 80])
def test_an_eviction_takes_only_what_is_needed_of_a_group(fake, rank, server, lack):
    """At 50 MiB the exporter leaves whole, while the importer still has the old memory."""
    link = Link(rank("--idle", "1h"), rank("--idle", "1h"), size=40 * MIB)
    private = link.importer.make("cuMemAlloc", 30 * MIB)
    link.importer.fill(private, 9, 4)
    run("budget", "150MiB")
    newcomer = server("newcomer", (150 - 94 + lack) * MIB)
    assert decisions()["suspend_for_room"] == 2
    link.check()
    assert link.importer.read(private) == [9] * 4
    assert newcomer.ask("check") == "ok"
    link.check()


def test_a_busy_group_is_preempted_between_collectives(fake, rank, server):
    run("budget", "150MiB")
    link = Link(*[rank("--idle", "1h", "--keep-context") for _ in range(2)])
    link.exporter.make("cuMemAlloc", 100 * MIB)
    link.start_collectives()
    urgent = server("urgent", 100 * MIB, "--priority", "1", idle="200ms")
    for _ in range(2):
        link.await_progress()
        assert urgent.ask("check") == "ok"
    link.await_progress()
    assert decisions()["preempt"] >= 2


@pytest.mark.parametrize("way", WAYS)
def test_a_group_that_is_one_tree_is_saved(driver, images, way):
    running = images.start(command=(sys.executable, rank_module.__file__, way))
    assert running.ask("") == "1"
    images.save()
    restored = images.restore()
    assert [restored.ask("") for _ in range(2)] == ["2", "3"]
    restored.cycle()
    assert restored.ask("") == "4"


def test_a_group_of_two_trees_is_not_saved(fake, criu, rank, tmp_path):
    link = Link(rank("--savable", "--name", "chat"), rank())
    message = failure("save", "chat", tmp_path / "image")
    assert f"shares GPU memory with process {link.importer.pid}" in message
    link.check()
