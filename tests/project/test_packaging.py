"""Installing as a user would, and using the result from outside the tree."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness import BUILD, ROOT, write_model

needs_micromamba = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def conda_environment(folder, *packages):
    output_of("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *packages)


def run_cpp_example(folder, *definitions):
    shutil.copytree(ROOT / "examples/attach", folder / "example")
    output_of("cmake", "-S", "example", "-B", "example/build", *definitions, cwd=folder)
    output_of("cmake", "--build", "example/build", cwd=folder)
    model = write_model(folder / "m.safetensors", {"w": ("F32", [1], b"abcd")})
    printed = output_of(folder / "example/build/attach", model, cwd=folder)
    assert re.fullmatch(r"w: F32, 4 bytes at 0x\w+00 on \S+\n", printed)


def test_cmake_install_can_be_moved_and_found(tmp_path):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    run_cpp_example(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    pipeline = ["-S", ROOT / "examples/pipeline", "-B", tmp_path / "pipeline"]
    output_of("cmake", *pipeline, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "pipeline")
    assert output_of(prefix / "bin/vramp", "--version").startswith("vramp ")


def test_the_library_needs_and_exports_nothing_foreign():
    library = BUILD / "vramp/lib/libvramp.so"
    needed = re.findall(r"NEEDED.*\[(?:lib)?([a-z_+]+)", output_of("readelf", "-d", library))
    assert "c" in needed
    assert set(needed) <= {"c", "m", "dl", "pthread", "stdc++", "gcc_s", "ld"}
    symbols = output_of("nm", "-D", "--defined-only", "--demangle", library).splitlines()
    assert [
        symbol for symbol in symbols if not re.search("vramp::| vramp_| CarmaIPCS::", symbol)
    ] == []


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository of the sources as they are, and a fresh environment on PATH."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # The other tests show that an optimized build works, and these take half the time without.
    monkeypatch.setenv(
        "SKBUILD_CMAKE_DEFINE",
        "CMAKE_CXX_FLAGS_RELEASE=-O0;VRAMP_GPU_GENERATIONS=90;VRAMP_PRECOMPILE=ON",
    )
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns("build", ".*", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        output_of("git", *command, cwd=checkout)
    return checkout


def use_installation(checkout):
    folder = checkout.parent
    shutil.rmtree(checkout)
    assert "identical" in output_of("python", ROOT / "examples/demo.py", cwd=folder)
    assert output_of("vramp", "ls", "--json", cwd=folder) == "[]\n"
    assert (folder / "venv/bin/vramp").read_bytes().startswith(b"\x7fELF")
    ask = 'source "$0"; COMP_WORDS=(vramp su); COMP_CWORD=1; _vramp; echo $COMPREPLY'
    script = folder / "venv/share/bash-completion/completions/vramp"
    assert output_of("bash", "-c", ask, script) == "suspend\n"
    assert (folder / "venv/share/systemd/user/vramp-keeper.service").exists()
    run_cpp_example(folder)


@pytest.mark.packaging
@pytest.mark.timeout(1200)
@needs_micromamba
def test_a_wheel(checkout, tmp_path):
    output_of("make", "wheel", "PYTHONS=3.12", cwd=checkout)
    [wheel] = (checkout / "dist").iterdir()
    wheel = wheel.rename(tmp_path / wheel.name)
    assert wheel.name.endswith("-cp312-abi3-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"LICENSE", "NOTICE"} <= {name.split("licenses/")[-1] for name in archive.namelist()}
    # The README's extra is met by what the tests run with, whichever Python that is.
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--dry-run"]
    retagged = shutil.copy(wheel, tmp_path / wheel.name.replace("cp312-abi3", "py3-none"))
    assert "transformers" in output_of(*pip, f"{retagged}[transformers]")

    # A later Python than it was built with, and the oldest libc and libstdc++ that it promises.
    shutil.rmtree(tmp_path / "venv")
    conda_environment(tmp_path / "venv", "python=3.13", "pip")
    output_of("pip", "install", "--no-index", wheel)
    work = checkout / "build/wheel"
    libc = work / "compiler/x86_64-conda-linux-gnu/sysroot/lib64"
    libraries = f"{libc}:{work}/oldest-libstdcxx/lib:{work}/compiler/lib"
    [command] = tmp_path.glob("venv/lib/python3.13/site-packages/vramp/bin/vramp")
    model = write_model(tmp_path / "old.safetensors", {"w": b"abcd"})
    loader = [libc / "ld-linux-x86-64.so.2", "--library-path", libraries]
    assert "1 tensor" in output_of(*loader, command, "inspect", model)
    use_installation(checkout)


@pytest.mark.packaging
@needs_micromamba
def test_the_lowest_pytorch_that_is_allowed(tmp_path):
    lowest = re.search(r'^torch = \["torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text(), re.M)
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    conda_environment(tmp_path / "old", python, f"pytorch={lowest[1]}.0=cpu_generic*")
    script = """
import pathlib, sys, torch, vramp.torch
assert torch.__version__.startswith(sys.argv[1])
trained = torch.nn.Linear(2, 2)
vramp.torch.save_file(trained.state_dict(), "m.safetensors")
net = vramp.torch.assign(torch.nn.Linear(2, 2, device="meta"), vramp.load("m.safetensors", "cpu"))
assert torch.equal(net(torch.ones(2)), trained(torch.ones(2)))
rows = vramp.torch.safe_open("m.safetensors", "cpu").get_slice("weight")[[1, 0]]
assert torch.equal(rows, trained.weight[[1, 0]])
try:
    net.weight.data.zero_()
except vramp.ReadOnlyError:
    print("guarded")
"""
    assert (
        output_of(tmp_path / "old/bin/python", "-c", script, lowest[1], cwd=tmp_path) == "guarded\n"
    )


@pytest.mark.packaging
@pytest.mark.timeout(1200)
def test_an_install_from_git(checkout):
    output_of("pip", "install", f"git+{checkout.as_uri()}")
    use_installation(checkout)
