"""Draws the README's chart. Usage: chart.py RESULTS OUTPUT.svg"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure


class Headline(NamedTuple):
    job: str
    peer: str
    ratio: float
    gpu: str


def find(rows: list[dict[str, Any]], **wanted: str) -> dict[str, Any]:
    return next(row for row in rows if wanted.items() <= row.items())


def headlines(results: Path) -> list[Headline]:
    """Each ratio is of two figures of one report."""
    peers, models, suspend, alloc, io, ipc = (
        json.loads((results / f"{name}.json").read_text())
        for name in ("peers", "models", "suspend", "alloc", "io", "ipc")
    )
    rows = []

    def add(job: str, peer: str, ratio: float, report: dict[str, Any]) -> None:
        rows.append(Headline(job, peer, ratio, report.get("link", report)["device_model"]))

    theirs, ours = (find(peers["results"], loader=name) for name in ("safetensors", "vramp"))
    add("Load 16 GB", "safetensors", theirs["later_seconds"] / ours["later_seconds"], peers)
    built = models["seconds"]["from_pretrained"]
    for source in ("page cache", "resident"):
        ratio = built["transformers"] / built[source]
        add(f"from_pretrained, {source}", "transformers", ratio, models)
    for step in ("suspend", "resume"):
        ratio = suspend["driver_first"][f"{step}_seconds"] / suspend["first"][f"{step}_seconds"]
        add(f"{step.title()} {suspend['bytes'] / 2**30:.0f} GiB", "the driver", ratio, suspend)
    ours, theirs = alloc["pairs"][0], find(alloc["pairs"], allocator="cudaMallocAsync")
    ratio = theirs["random_seconds"] / ours["random_seconds"]
    add("Allocate and free", "cudaMallocAsync", ratio, alloc)
    for name in ("cached reads", "batches of 4 KiB reads"):
        figure = find(io["figures"], name=name)
        add(name[0].upper() + name[1:], "cuFile", figure["vramp"] / figure["nvidia"], io)
    ours, theirs = sorted(
        (row for row in ipc["figures"] if "PyTorch" in row["group"]),
        key=lambda row: row["name"] == "torch.multiprocessing",
    )
    add("Pass a frame and back", theirs["name"], theirs["p50_seconds"] / ours["p50_seconds"], ipc)
    return rows


def draw(rows: list[Headline], output: Path) -> None:
    figure = Figure(figsize=(8, 0.36 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.job}  (vs {row.peer})" for row in rows]
    bars = axes.barh(labels, [row.ratio for row in rows], height=0.6, color="#2a78b5")
    axes.bar_label(bars, [f"{row.ratio:.1f}x" for row in rows], padding=4)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xticks([1], ["1x"])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("Times as fast, on " + " and ".join(sorted({row.gpu for row in rows})))
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "vramp"}):
        figure.savefig(output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(headlines(Path(sys.argv[1])), Path(sys.argv[2]))
