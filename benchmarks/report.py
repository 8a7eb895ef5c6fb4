"""Turns measurements into tables and a plot."""

import contextlib
import json
import platform
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from timing import COMPILED, FLOOR, LARGE, OURS, TORCH

import ddpnorm

Row = dict[str, Any]

HEADER = (
    "| Work | Case | ddpnorm, µs (10% to 90%) | Speed-up: eager | compiled | Times the floor "
    "| Peak MB: ddpnorm | torch |\n|---|---|--:|--:|--:|--:|--:|--:|"
)


def environment(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "cpu": named[1] if named else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "ddpnorm": ddpnorm.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


class Journal:
    """Rows and failures, each written to a JSON file as it comes."""

    def __init__(self, path: Path, environment: dict[str, Any]) -> None:
        self.rows: list[Row] = []
        self.failures: dict[str, str] = {}
        self._path, self._environment = path, environment
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._write()
        print(line(row), flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record an exception, and go on."""
        try:
            yield
        except Exception as error:
            self.failures[what] = traceback.format_exc()[-2000:]
            self._write()
            print(f"FAILED: {what}: {error!r}", flush=True)

    def _write(self) -> None:
        record = {"environment": self._environment, "rows": self.rows, "failures": self.failures}
        draft = self._path.with_suffix(".draft")  # the process may be killed at any moment
        draft.write_text(json.dumps(record, indent=1))
        draft.replace(self._path)


def speed_up(row: Row, rival: str) -> float | None:
    return row["results"][rival]["over_ours"] if rival in row["results"] else None


def line(row: Row) -> str:
    results, floor = row["results"], speed_up(row, FLOOR)
    middle, low, high = (results[OURS][key] * 1e6 for key in ("median", "p10", "p90"))
    ratios = (speed_up(row, TORCH), speed_up(row, COMPILED), floor and 1 / floor)
    cells = [row["group"], row["name"], f"{middle:.0f} ({low:.0f} to {high:.0f})"]
    cells += [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
    cells += [
        f"{results[n]['peak_bytes'] / 2**20:.1f}" if "peak_bytes" in results.get(n, ()) else ""
        for n in (OURS, TORCH)
    ]
    return f"| {' | '.join(cells)} |"


def summary(rows: list[Row]) -> str:
    lines = [
        "| Work | Cases | Speed-up: median | geometric mean | worst "
        "| Over compiled: median | worst | Times the floor, from 16 MB: median |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for group, members in _by_group(rows).items():
        lines.append(_summary_line(group, members))
        for kind in ("bfloat16", "NHWC") if group == "batch norm" else ():
            chosen = [row for row in members if kind in row["name"]]
            lines.append(_summary_line(f"{group}, {kind} alone", chosen))
    return "\n".join(filter(None, lines))


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _by_group([row for row in rows if TORCH in row["results"]])
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for rival, label, shift in (
        (TORCH, "over torch", -0.13),
        (COMPILED, "over compiled torch", 0.13),
    ):
        points = [
            (ratio, height + shift)
            for height, members in enumerate(groups.values())
            for row in members
            if (ratio := speed_up(row, rival))
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), s=18, alpha=0.65, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set(xlabel="ddpnorm's speed-up, a dot for each case", title=title)
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _by_group(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["group"]].append(row)
    return groups


def _summary_line(work: str, rows: list[Row]) -> str | None:
    eager, compiled = ([x for r in rows if (x := speed_up(r, n))] for n in (TORCH, COMPILED))
    if not eager:
        return None
    floors = [1 / x for row in rows if row["bytes"] >= LARGE and (x := speed_up(row, FLOOR))]
    figures = [(median, eager), (geometric_mean, eager), (min, eager)]
    figures += [(median, compiled), (min, compiled), (median, floors)]
    cells = [f"{statistic(ratios):.2f}" if ratios else "" for statistic, ratios in figures]
    return f"| {work} | {len(eager)} | {' | '.join(cells)} |"
