"""Small programs in C and C++, built against the library as users build theirs."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from harness import BUILD, ROOT

SITE = Path(sysconfig.get_paths()["purelib"])
CUDA = next(
    folder
    for folder in (
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include",
        SITE / "nvidia/cu13/include",
    )
    if folder.is_dir()
)
# The resource's member functions changed after CCCL 3.0. RMM's wheel brings a later one.
CCCL = {"toolkit": CUDA / "cccl", "rapids": SITE / "librmm/include/rapids"}

EXITS_WITH_BLOCKS = """
#include <thread>
#include <vramp/vramp.hpp>

// Made before CUDA starts, so destroyed after it has shut down.
struct Global {
  std::optional<vramp::Stream> stream;
  std::optional<vramp::Reservation> reservation;
  vramp::Manager* manager = nullptr;
  void* blocks[3] = {};
  ~Global() {
    manager->deallocate(blocks[0], *stream);
    manager->deallocate(blocks[1], {});
    manager->deallocate(blocks[2], *stream);
  }
} global;

int main(int, char** arguments) {
  vramp::Device& device = vramp::Device::open(arguments[1]);
  vramp::Manager& manager = *(global.manager = &vramp::Manager::of(device));
  global.blocks[0] = manager.allocate(100, global.stream.emplace(device));
  global.blocks[1] = manager.allocate(100, {});
  global.blocks[2] = manager.allocate(100, *global.stream, {.tag = "parked"});
  global.reservation = manager.reserve(100);
  manager.park("parked");
  auto* busy = new vramp::Stream(device);
  manager.deallocate(manager.allocate(100, *busy), *busy);
  std::thread([&manager, busy] {
    for (;;) manager.deallocate(manager.allocate(100, *busy), *busy);
  }).detach();
  return 7;
}
"""


def build(tmp_path, *command):
    library = BUILD / "vramp/lib"
    program = tmp_path / "program"
    link = [f"-L{library}", f"-Wl,-rpath,{library}", "-lvramp", "-pthread", "-o", program]
    subprocess.run([*command, f"-I{ROOT / 'include'}", *link], check=True)
    return program


def test_the_c_example(tmp_path):
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    program = build(tmp_path, "cc", *strict, ROOT / "examples/pool/pool.c")
    assert subprocess.check_output(program) == b"parked: 0 MiB\nawake: 16 MiB\n"


@pytest.mark.parametrize("driver", ["fake_gpus", "gpu"])
@pytest.mark.parametrize("cccl", CCCL)
def test_the_cccl_resource(tmp_path, request, driver, cccl):
    request.getfixturevalue(driver)
    if not CCCL[cccl].is_dir():
        pytest.skip(f"{CCCL[cccl]} is not installed")
    source = Path(__file__).with_name("cccl_program.cpp")
    program = build(tmp_path, "c++", "-std=c++20", source, f"-I{CCCL[cccl]}", f"-I{CUDA}")
    assert subprocess.check_output(program) == b"2048 0 xxx equal\n"


def test_destructors_at_exit(tmp_path, command_device):
    source = tmp_path / "exits.cpp"
    source.write_text(EXITS_WITH_BLOCKS)
    program = build(tmp_path, "c++", "-std=c++20", source)
    assert subprocess.run([program, command_device], check=False).returncode == 7


@pytest.mark.parametrize("driver", ["fake_gpus", "gpu"])
def test_carmas_handles_open_with_the_drivers_own_calls(tmp_path, request, driver):
    request.getfixturevalue(driver)
    source, cuda = Path(__file__).with_name("carma_program.cpp"), BUILD / "fake-driver/libcuda.so.1"
    program = build(tmp_path, "c++", "-std=c++11", source, f"-I{CUDA}", cuda)
    assert subprocess.run(program, stdout=subprocess.PIPE, check=False).stdout == b"42 ok\n"


def test_the_pipeline_example(tmp_path):
    program = build(tmp_path, "c++", "-std=c++20", ROOT / "examples/pipeline/pipeline.cpp")
    roles = "camera", "cropper", "viewer"
    started = [subprocess.Popen([program, role], stdout=subprocess.PIPE) for role in roles]
    printed = [process.communicate()[0] for process in started]
    assert [process.returncode for process in started] == [0, 0, 0]
    assert printed[2] == b"100 crops of one shade; the last was 100\n"
