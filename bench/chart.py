"""Draws the README's chart. Usage: chart.py RESULTS OUTPUT.svg"""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

Report = dict[str, Any]
Ratios = Iterator[tuple[str, str, float]]  # The job, the peer, and how many times as fast.


class Headline(NamedTuple):
    job: str
    peer: str
    ratio: float
    gpu: str


def find(rows: list[Report], **wanted: str) -> Report:
    return next(row for row in rows if wanted.items() <= row.items())


def of_engines(report: Report) -> Ratios:
    """A turn is the time from a request for the sleeping one of two servers to its answer."""
    for engine, cache, job, peer in [
        ("vllm", "one prompt", "Swap to vLLM", "the driver's checkpoint"),
        ("llama", "one prompt", "Swap to llama.cpp", "the driver's checkpoint"),
        ("vllm", "one prompt", "Swap to vLLM", "sleep mode"),
        ("vllm", "full", "Swap to vLLM, its KV cache full", "sleep mode"),
    ]:
        rows = [row for row in report["rows"] if (row["engine"], row["cache"]) == (engine, cache)]
        if rows:
            theirs, ours = (find(rows, method=one)["turn"] for one in (peer, "vramp run --idle"))
            yield job, peer.removesuffix("'s checkpoint"), theirs / ours


def of_peers(report: Report) -> Ratios:
    theirs, ours = (find(report["results"], loader=name) for name in ("safetensors", "vramp"))
    ratio = theirs["later_seconds"] / ours["later_seconds"]
    yield f"Load {ours['bytes'] / 1e9:.0f} GB", "safetensors", ratio


def of_models(report: Report) -> Ratios:
    built = report["seconds"]["from_pretrained"]
    for source in ("page cache", "resident"):
        yield f"from_pretrained, {source}", "transformers", built["transformers"] / built[source]


def of_suspend(report: Report) -> Ratios:
    for step in ("suspend", "resume"):
        ratio = report["driver_first"][f"{step}_seconds"] / report["first"][f"{step}_seconds"]
        yield f"{step.title()} {report['bytes'] / 2**30:.0f} GiB", "the driver", ratio


def of_alloc(report: Report) -> Ratios:
    ours, theirs = report["pairs"][0], find(report["pairs"], allocator="cudaMallocAsync")
    ratio = theirs["random_seconds"] / ours["random_seconds"]
    yield "Allocate on vramp's stream", theirs["allocator"], ratio


def of_io(report: Report) -> Ratios:
    for name in ("cached reads", "batches of 4 KiB reads"):
        figure = find(report["figures"], name=name)
        if figure["nvidia"] is not None:
            yield name[0].upper() + name[1:], "cuFile", figure["vramp"] / figure["nvidia"]


def of_ipc(report: Report) -> Ratios:
    peer = "torch.multiprocessing"
    rows = [row for row in report["figures"] if "PyTorch" in row["group"]]
    for ours in (row for row in rows if row["name"] != peer):
        ratio = find(rows, name=peer)["p50_seconds"] / ours["p50_seconds"]
        yield "Pass a frame and back", peer, ratio


def headlines(results: Path) -> Iterator[Headline]:
    """Of the reports that are there. Each ratio is of two figures of one report."""
    for name, ratios in {
        "engines": of_engines,
        "suspend": of_suspend,
        "peers": of_peers,
        "models": of_models,
        "alloc": of_alloc,
        "io": of_io,
        "ipc": of_ipc,
    }.items():
        path = results / f"{name}.json"
        if path.exists():
            report = json.loads(path.read_text())
            gpu = report.get("link", report).get("device_model") or report["gpu"].split(",")[0]
            yield from (Headline(*ratio, gpu) for ratio in ratios(report))


def draw(rows: list[Headline], output: Path) -> None:
    figure = Figure(figsize=(8, 0.36 * len(rows) + 0.7), layout="constrained")
    axes = figure.subplots()
    usual = statistics.mode(row.gpu for row in rows)
    labels = [f"{row.job}  (vs {row.peer})" + f", {row.gpu}" * (row.gpu != usual) for row in rows]
    bars = axes.barh(labels, [row.ratio for row in rows], height=0.6, color="#2a78b5")
    axes.bar_label(bars, [f"{row.ratio:.1f}x" for row in rows], padding=4)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xticks([1], ["1x"])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"Times as fast, on {usual}")
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "vramp"}):
        figure.savefig(output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    if not (found := list(headlines(Path(sys.argv[1])))):
        sys.exit(f"{sys.argv[1]} has no report with a headline")
    draw(found, Path(sys.argv[2]))
