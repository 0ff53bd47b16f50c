"""The package without torch."""

import ast
import gc
import importlib.util
import os
import pickle
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors

import vramp
from harness import (
    MIB,
    eventually,
    file_bytes,
    keepers,
    python,
    report,
    run,
    write_model,
    write_sparse_model,
)

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def model(tmp_path):
    tensors = {
        "odd é\0": b"abc",
        "w": ("F32", [2, 3], MATRIX.tobytes()),
        "half": ("BF16", [], b"\x80?"),
    }
    return write_model(tmp_path / "m.safetensors", tensors)


def test_load_file_describes_its_tensors(model, device):
    tensors = vramp.load_file(model, device)
    assert list(tensors) == ["odd é\0", "w", "half"]
    w = tensors["w"]
    assert (w.dtype, w.shape, w.nbytes, w.device, w.read_only) == ("F32", (2, 3), 24, device, False)
    assert w.data_ptr() % 256 == 0
    assert w.tobytes() == MATRIX.tobytes()
    assert (w.raw().dtype, w.raw().shape, w.raw().data_ptr()) == ("U8", (24,), w.data_ptr())
    assert repr(w) == f"<vramp.Tensor 'w' F32 [2, 3] on {device}>"


def test_numpy_takes_them_without_a_copy(model):
    tensors = vramp.load_file(model, "host")
    array = np.from_dlpack(tensors["w"])
    assert array.ctypes.data == tensors["w"].data_ptr() == np.asarray(tensors["w"]).ctypes.data
    assert np.array(tensors["w"]).ctypes.data != array.ctypes.data
    array += 1
    assert tensors["w"].tobytes() == (MATRIX + 1).tobytes()
    assert np.from_dlpack(tensors["half"].raw()).tolist() == [0x80, 0x3F]


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_gpu_libraries_take_them_without_a_copy(model, gpu, library, monkeypatch):
    if not importlib.util.find_spec(library.partition(".")[0]):
        pytest.skip(f"needs {library}")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run("load", model, "--device", "cuda")
    script = f"""
import sys, vramp, {library} as library
for w in (vramp.load_file(sys.argv[1])["w"], vramp.attach("m")["w"]):
    array = library.from_dlpack(w)
    print(array.__cuda_array_interface__["data"][0] == w.data_ptr(), float((array * 2).sum()))
"""
    assert python(script, model) == "True 30.0\n" * 2


def test_an_array_keeps_its_memory_and_then_lets_go(model):
    run("load", model, "--device", "host")
    array = np.from_dlpack(vramp.attach("m")["w"])
    gc.collect()
    assert report("ls")[0]["users"] == 1
    assert not array.flags.writeable
    assert np.array_equal(array, MATRIX)
    del array
    assert report("ls")[0]["users"] == 0


def test_a_bundle_parks_unless_it_is_attached_and_wakes(model):
    name = vramp.load(model, "host")
    vramp.park(name)
    assert report("ls")[0]["state"] == "parked"
    vramp.wake(name)
    assert report("ls")[0]["state"] == "resident"
    attached = vramp.attach(name)
    with pytest.raises(vramp.Error, match="attached"):
        vramp.park(name)
    assert attached["w"].tobytes() == MATRIX.tobytes()
    with pytest.raises(vramp.NotFoundError):
        vramp.wake("absent")


def test_attached_host_memory_cannot_be_written(model):
    run("load", model, "--device", "host")
    script = "import ctypes, vramp; w = vramp.attach('m')['w']; ctypes.memset(w.data_ptr(), 0, 24)"
    python(script, status=-signal.SIGSEGV)
    assert vramp.attach("m")["w"].tobytes() == MATRIX.tobytes()


def test_errors_have_classes_that_python_knows(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^cannot open .*absent") as missing:
        vramp.load_file(tmp_path / "absent", "cpu")
    error = pickle.loads(pickle.dumps(missing.value))
    assert (error.code, error.subject, error.errno) == ("not_found", str(tmp_path / "absent"), 2)
    with pytest.raises(vramp.Error) as refused:
        vramp.load_file(tmp_path / ("n" * 300), "host")
    assert refused.value.code == "ENAMETOOLONG"
    with pytest.raises(vramp.NotFoundError, match="no bundle named 'absent'"):
        vramp.attach("absent")
    with pytest.raises(vramp.InvalidFileError, match="not a JSON object"):
        vramp.load_file(write_header(tmp_path, b"[]"), "host")
    with pytest.raises(vramp.Error, match="not a device"):
        vramp.load_file(tmp_path, "gpu")
    with pytest.raises(MemoryError, match=r"^cannot load .* needs 4\.0 TiB") as raised:
        vramp.load_file(write_sparse_model(tmp_path / "huge", 2**42), "host")
    assert pickle.loads(pickle.dumps(raised.value)).needed == 2**42


def write_header(folder, header, data=b""):
    path = folder / "raw.safetensors"
    path.write_bytes(file_bytes(header, data))
    return path


def test_whatever_the_reference_library_loads_is_loaded_alike(tmp_path):
    header = (
        b'{"__metadata__":{"a":"b"},"x":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4],"e":[1]},'
        b'"y\\u00e9":{"dtype":"F4","shape":[8],"data_offsets":[4,8]},"z":["U8",[0],[8,8]]} '
    )
    generator = random.Random(7)
    accepted = 0
    for _ in range(4000):
        mutated = bytearray(header)
        at = generator.randrange(len(header))
        mutated[at : at + generator.randrange(3)] = generator.choices(
            b'0128 \n,:"{}[]-.exyz\\', k=generator.randrange(3)
        )
        path = write_header(tmp_path, bytes(mutated), b"01234567")
        try:
            expected = dict(safetensors.deserialize(path.read_bytes()))
        except safetensors.SafetensorError:
            continue
        accepted += 1
        loaded = vramp.load_file(path, "host")
        assert expected == {
            name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "data": tensor.tobytes()}
            for name, tensor in loaded.items()
        }
    assert accepted > 400


def test_a_wait_releases_the_gil_and_ends_on_ctrl_c(model):
    run("load", model, "--device", "host")
    [keeper] = keepers()
    main = threading.get_ident()

    def interrupt_once_it_waits():
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "attach")
        signal.pthread_kill(main, signal.SIGINT)

    os.kill(keeper, signal.SIGSTOP)
    try:
        threading.Thread(target=interrupt_once_it_waits).start()
        with pytest.raises(KeyboardInterrupt):
            vramp.attach("m")
    finally:
        os.kill(keeper, signal.SIGCONT)


def test_a_load_releases_the_gil_and_ends_on_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMP_THREADS", "1")
    script = """
import os, signal, sys, threading, vramp
def is_loading():
    resident_pages = int(open("/proc/self/statm").read().split()[1])
    return resident_pages * os.sysconf("SC_PAGESIZE") > 100 * 2**20
def interrupt():
    while not is_loading():
        pass
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    kept = vramp.load_file(sys.argv[1], "host")
except KeyboardInterrupt:
    print("interrupted", is_loading())
"""
    path = write_sparse_model(tmp_path / "slow", 1000 * MIB)
    assert python(script, path) == "interrupted False\n"


def test_a_forked_child_attaches_afresh(model):
    run("load", model, "--device", "host")
    script = """
import os, sys, vramp
inherited = vramp.attach("m")["w"]
content = inherited.tobytes()
if os.fork() == 0:
    try:
        inherited.tobytes()
    except vramp.Error as error:
        print("fork" in str(error))
    own = [vramp.attach("m"), vramp.load_file(sys.argv[1], "host")]
    print(all(tensors["w"].tobytes() == content for tensors in own))
    sys.exit()
print(os.wait()[1])
"""
    assert python(script, model) == "True\nTrue\n0\n"


def test_a_forked_child_writes_only_to_its_own_copy(model):
    script = """
import ctypes, os, sys, vramp
w = vramp.load_file(sys.argv[1], "host")["w"]
before = w.tobytes()
if os.fork() == 0:
    ctypes.memset(w.data_ptr(), 0, w.nbytes)
    os._exit(0)
print(os.wait()[1], w.tobytes() == before)
"""
    assert python(script, model) == "0 True\n"


def test_exit_while_a_daemon_thread_loads_is_quiet(tmp_path, command_device):
    script = """
import os, sys, threading, time, vramp
os.dup2(1, 2)
def load_forever():
    while True:
        vramp.load_file(*sys.argv[1:])
        loaded.set()
class SlowToFinalize:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
sys.slow = SlowToFinalize()
loaded = threading.Event()
threading.Thread(target=load_forever, daemon=True).start()
loaded.wait()
"""
    assert python(script, write_sparse_model(tmp_path / "m", 200 * MIB), command_device) == ""


def test_exit_with_tensors_alive_is_quiet(model, command_device):
    run("load", model, "--device", command_device)
    script = """
import os, sys, vramp
os.dup2(1, 2)
kept = [vramp.attach("m"), vramp.load_file(*sys.argv[1:])]
kept.append(kept)
"""
    assert python(script, model, command_device) == ""


def test_torch_is_optional(model):
    script = """
import sys
sys.modules["torch"] = sys.modules["numpy"] = None
import vramp
print(len(vramp.load_file(sys.argv[1], "host")))
try:
    import vramp.torch
except ImportError as error:
    print("pip install torch" in str(error))
"""
    assert python(script, model) == "3\nTrue\n"


def test_the_stubs_match_the_module():
    stubs = ast.parse(Path(vramp.__file__).with_name("_core.pyi").read_text())
    pending = [(stubs, vramp._core)]
    while pending:
        stub, real = pending.pop()
        nodes = [node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        declared = {node.name for node in nodes}
        assert {name for name in vars(real) if not name.startswith("__")} <= declared
        assert declared <= set(dir(real))
        pending += [(n, getattr(real, n.name)) for n in nodes if isinstance(n, ast.ClassDef)]
