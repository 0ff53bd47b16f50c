"""Under a process's limits, vramp works or names the limit."""

import resource
import subprocess
import sys

import pytest

from harness import COMMAND, GIB, MIB, SANITIZED, needs_package, run, write_model

pytestmark = pytest.mark.skipif(SANITIZED, reason="sanitizers reserve terabytes of addresses")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.safetensors", {"w": bytes(24 * MIB)})


def under(limit, size, *command):
    def lower():
        resource.setrlimit(limit, (size, size))

    return subprocess.run(command, capture_output=True, check=False, preexec_fn=lower)


@pytest.mark.parametrize(
    ("limit", "flag"),
    [(resource.RLIMIT_AS, "v"), (resource.RLIMIT_DATA, "d"), (resource.RLIMIT_FSIZE, "f")],
)
def test_a_command_works_or_names_the_limit(model, limit, flag):
    run("load", model, "--name", "resident")
    statuses = set()
    for size in [mib * MIB for mib in (*range(16, 160, 8), 256, 512, 8192)]:
        model.touch()
        for words in (["load", model], ["cat", "resident", "w"], ["ls"], ["top"]):
            result = under(limit, size, COMMAND, *words)
            statuses.add(result.returncode)
            assert result.returncode == 0 or f"ulimit -{flag}".encode() in result.stderr, size
    assert statuses == {0, 1}


@needs_package
def test_the_usual_limit_of_a_cluster_is_enough(model):
    script = """if True:
        import sys, vramp
        tensors = [vramp.load_file(sys.argv[1], "host", tag=tag)["w"] for tag in (None, "tag") * 20]
        vramp.save_file({"w": tensors[0]}, sys.argv[1])
        assert vramp.attach(vramp.load(sys.argv[1], "host"))["w"].nbytes == tensors[0].nbytes
    """
    result = under(resource.RLIMIT_AS, 8 * GIB, sys.executable, "-c", script, model)
    assert result.returncode == 0, result.stderr.decode()
