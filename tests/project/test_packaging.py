"""Installing as a user would, and using the result from outside the tree."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness import BUILD, ROOT, write_model


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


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
    ask = 'source "$0"; COMP_WORDS=(vramp su); COMP_CWORD=1; _vramp; echo $COMPREPLY'
    script = folder / "venv/share/bash-completion/completions/vramp"
    assert output_of("bash", "-c", ask, script) == "suspend\n"
    assert (folder / "venv/share/systemd/user/vramp-keeper.service").exists()
    run_cpp_example(folder)


@pytest.mark.packaging
@pytest.mark.timeout(1200)
def test_a_wheel(checkout, tmp_path):
    output_of("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".", cwd=checkout)
    [wheel] = tmp_path.glob("vramp-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"LICENSE", "NOTICE"} <= {name.split("licenses/")[-1] for name in archive.namelist()}
    # The README's extra is met by what the tests run with.
    pip = [sys.executable, "-m", "pip", "install", "--no-index"]
    assert "transformers" in output_of(*pip, "--dry-run", f"{wheel}[transformers]")
    output_of("pip", "install", "--no-index", wheel)
    use_installation(checkout)


@pytest.mark.packaging
@pytest.mark.timeout(1200)
def test_an_install_from_git(checkout):
    output_of("pip", "install", f"git+{checkout.as_uri()}")
    use_installation(checkout)
