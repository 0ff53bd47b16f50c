"""Load a model in one process and, once that has gone, attach to it from another.

Usage: demo.py [MODEL]. Without a model it writes a small one of random weights.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import vramp

COMMAND = [sys.executable, "-m", "vramp"]


def write_model(path: Path) -> None:
    size = 1024 * 4096 * 2
    header = {
        f"layers.{i}.weight": {
            "dtype": "BF16",
            "shape": [1024, 4096],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(32)
    }
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _ in header:
            file.write(os.urandom(size))


def run_command(*arguments: str) -> None:
    print("$ vramp", *arguments, flush=True)
    if subprocess.run([*COMMAND, *arguments], check=False).returncode != 0:
        sys.exit(1)


def check_bytes(model: Path, tensors: dict[str, vramp.Tensor]) -> None:
    listed = json.loads(subprocess.check_output([*COMMAND, "inspect", model, "--json"]))["tensors"]
    for entry in listed:
        with open(entry["file"], "rb") as file:
            file.seek(entry["offset"])
            if tensors[entry["name"]].tobytes() != file.read(entry["bytes"]):
                sys.exit(f"tensor {entry['name']!r} differs from its file")
    print(f"all {len(listed)} tensors are identical to the file's")


def demonstrate(model: Path) -> None:
    name = f"demo-{os.getpid()}"
    run_command("load", str(model), "--name", name)
    try:
        print(f"\nThat process has exited. In another:\n>>> vramp.attach({name!r})")
        tensors: dict[str, vramp.Tensor] = {}
        for note in ("with the start of CUDA, if there is a GPU", "once more"):
            tensors.clear()
            start = time.perf_counter()
            tensors = vramp.attach(name)
            print(f"attached in {(time.perf_counter() - start) * 1e3:.2f} ms ({note})")
        check_bytes(model, tensors)
        print()
        run_command("ls")
        tensors.clear()
    finally:
        run_command("drop", name)


def main() -> None:
    if len(sys.argv) > 1:
        demonstrate(Path(sys.argv[1]).expanduser())
        return
    with tempfile.TemporaryDirectory(prefix="vramp-demo-") as folder:
        model = Path(folder) / "model.safetensors"
        write_model(model)
        demonstrate(model)


if __name__ == "__main__":
    main()
