"""Emptying the page cache of a file, and measuring the disk that it is on."""

import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path


def files_in(path: Path) -> list[Path]:
    return [one for one in [path, *path.rglob("*")] if one.is_file()]


def bytes_in(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def drop_from_page_cache(files: Iterable[Path]) -> None:
    """Pages that a process has mapped or pinned stay."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_from_disks() -> int:
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters["pgpgin"]) * 1024


def seconds_to_read(files: Iterable[Path]) -> float:
    """What the disk needs for those bytes, with four readers that pass the page cache by."""
    quarters = [
        (file, part, file.stat().st_size // 2**26 + 1) for file in files for part in range(4)
    ]
    commands = "".join(
        f"if={file}\0skip={part * blocks}\0count={blocks}\0" for file, part, blocks in quarters
    )
    read = ["dd", "iflag=direct", "bs=16M", "of=/dev/null", "status=none"]
    start = time.perf_counter()
    subprocess.run(["xargs", "-0n3", "-P4", *read], input=commands.encode(), check=True)
    return time.perf_counter() - start
