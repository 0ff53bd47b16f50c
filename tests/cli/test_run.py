"""`vramp run`: starting a program, its allocations, its name, and `vramp ls`."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from harness import BUILD, COMMAND, MIB, failure, report, run
from suspension_harness import TEST_PROGRAM


def test_the_program_is_the_same_process_with_the_same_arguments():
    words = ["--name", "--", "-x", "[a,b]", "", "ls", "--json", "\n"]
    script = 'echo $$; printf "%s|" "$@"; exit 3'
    for separator in (["--"], [], ["--name", "n"], ["--name=n", "--legacy-ipc"]):
        command = [BUILD / "vramp/bin/vramp", "run", *separator, "sh", "-c", script, "sh", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.read() == f"{process.pid}\n" + "|".join(words) + "|"
        assert process.returncode == 3


def test_a_program_without_cuda_is_left_as_it_is():
    script = "ulimit -n; echo $LD_PRELOAD; ls /proc/$$/task /proc/self/fd; cat /proc/$$/maps"
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    options = {
        "env": {**os.environ, "LD_PRELOAD": "libm.so.6"},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, most)),
    }
    listing, maps = run("run", "sh", "-c", script, **options).stdout.decode().split("fd:\n")
    limit, preload, _, _thread, _ = listing.split()
    assert limit == "256"
    assert preload == f"libm.so.6:{BUILD}/vramp/lib/vramp/libvramp-preload.so"
    assert maps.split()[:4] == ["0", "1", "2", "3"]  # The last is ls's own.
    assert "libvramp-preload.so" in maps
    assert "libvramp.so" not in maps


def test_no_function_of_the_driver_appears_where_there_is_none():
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    assert run("run", sys.executable, "-c", script).stdout == b"False\n"


def test_what_cannot_be_run():
    assert "cannot run 'no such'" in failure("run", "no such")
    for wrong in ([], ["--"], ["--name", "12", "true"], ["--name=", "true"], ["--what", "true"]):
        run("run", *wrong, status=2)
    assert report("ls") == []


def test_an_installation_whose_path_has_a_space(tmp_path):
    shutil.copytree(BUILD / "vramp", tmp_path / "a b", ignore=shutil.ignore_patterns("_core*"))
    command = [tmp_path / "a b/bin/vramp", "run", "cat", "/proc/self/maps"]
    assert b"/a b/lib/vramp/libvramp-preload.so" in subprocess.check_output(command)


def test_a_name_works_wherever_a_pid_does(fake, program):
    name = "é \x1b[2J/../x"
    first = program(options=["--name", name])
    assert f"process {first.pid} is already named" in failure("run", "--name", name, "true")
    assert b"\x1b" not in run("suspend", name).stdout + run("ls").stdout
    assert report("state", name) == {"pid": int(first.pid), "state": "checkpointed"}
    run("resume", name)
    first.end()
    assert "no process is named" in failure("state", name)
    run("run", "--name", name, "true")


def test_ls_shows_where_the_bytes_are(driver, program, tmp_path):
    running = program(f"allocate {16 * MIB}", options=["--name", "server"])

    def listed():
        [entry] = report("ls")
        assert (entry["name"], entry["device"]) == ("server", "cuda:0")
        return [entry[key] for key in ("state", "gpu_bytes", "host_bytes", "disk_bytes")]

    state, total, *elsewhere = listed()
    assert (state, elsewhere) == ("running", [0, 0])
    run("suspend", running.pid, "--keep-context", "--to", tmp_path)
    state, context, *elsewhere = listed()
    assert (state, elsewhere) == ("parked", [0, 16 * MIB])
    assert context < total - 8 * MIB
    run("suspend", running.pid)
    assert listed() == ["checkpointed", 0, context, 16 * MIB]
    assert b"server  checkpointed  cuda:0" in run("ls").stdout


def test_small_allocations_share_regions_which_go_with_the_last(driver, program):
    running = program()
    sizes = [1, 700, MIB, MIB, 3, MIB + 1]
    addresses = [int(running.ask(f"allocate {size}")) for size in sizes]
    assert all(address % 512 == 0 for address in addresses)
    assert running.ask(f"range {addresses[1] + 699}") == f"{addresses[1]} 700"
    for regions in (3, 2, 2, 1, 1, 1):
        assert running.cycle("--keep-context")["bytes"] == regions * 2 * MIB
        assert running.is_well()
        running.ask("free")
    assert running.cycle("--keep-context")["bytes"] == 0


@pytest.mark.parametrize(("size", "error"), [(0, 1), (2**40, 2), (2**64 - 1, 2)])
def test_a_wrong_allocation_gets_the_drivers_answer(fake, program, size, error):
    assert program().ask(f"reserve {size}") == f"CUDA error {error}"


def test_legacy_ipc_leaves_allocations_to_the_driver(driver, program):
    running = program("allocate 4096", options=["--legacy-ipc"])
    assert "plain allocations" in running.cycle()["notes"][0]
    assert running.ask("legacy-ipc") == "ok"
    assert "uses a legacy CUDA IPC handle" in failure("suspend", running.pid)
    assert running.is_well()


def test_it_runs_where_pidfd_open_is_missing(fake, program):
    forbid = """
import ctypes, os, struct, sys
ENOSYS, PIDFD_OPEN = 38, 434
FAIL, ALLOW = 0x50000 | ENOSYS, 0x7FFF0000
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, PIDFD_OPEN), (6, 0, 0, FAIL), (6, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
seccomp_filter = struct.pack("HP", len(rules), ctypes.addressof(code))
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, seccomp_filter) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
    vramp = [sys.executable, "-c", forbid, COMMAND]
    running = program("allocate 4096", command=[*vramp, "run", TEST_PROGRAM], preloaded=False)
    for verb, state in ("suspend", "checkpointed"), ("resume", "running"):
        subprocess.run([*vramp, verb, running.pid], check=True)
        assert running.state() == state
