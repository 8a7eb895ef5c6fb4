"""ddpnorm beside torch's layers, on this machine. docs/benchmarks.md explains the method.

python benchmarks/run.py --quick
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpu_cases
import layer_cases
import model_cases
import report
import sync_cases
import torch
from timing import Case, keep_freed_memory, measure, measure_replays, use_a_side_stream

import ddpnorm

GPU_SUITES = {"large": gpu_cases.large_batches, "local-sync": gpu_cases.synchronized_locally}
LAYER_SUITES = {
    "spectral": layer_cases.spectral_norm,
    "batch": layer_cases.batch_norm,
    "eval": layer_cases.batch_norm_eval,
    "variants": layer_cases.variants,
    "reference": layer_cases.reference,
    "scaling": layer_cases.scaling,
}
MODEL_SUITES = {
    "model": model_cases.discriminator,
    "vision": model_cases.classifiers,
    "penalty": model_cases.penalty,
    "compile": model_cases.under_compile,
}
SUITES = [*GPU_SUITES, *MODEL_SUITES, *LAYER_SUITES, "sync"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time ddpnorm beside torch's layers.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="a few shapes, and no compiling")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, take a GPU's steps")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SUITES,
        metavar="SUITE",
        help=f"any of: {', '.join(SUITES)}; on the CPU the first two run only if named",
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("out/benchmarks.json"),
        metavar="FILE",
        help="the table (.md) and the plot (.png) go beside it",
    )
    return parser.parse_args()


def suites(
    settings: layer_cases.Settings, names: list[str]
) -> Iterator[tuple[str, Callable[[], Iterator[Case]]]]:
    models = {name: MODEL_SUITES[name] for name in names if name in MODEL_SUITES}
    layers = {name: suite for name in names if (suite := (GPU_SUITES | LAYER_SUITES).get(name))}
    if settings.device.type == "cpu":
        for name, suite in models.items():
            yield name, partial(suite, settings, "default allocator")
    is_kept = settings.device.type == "cpu" and keep_freed_memory()
    for name, layer_suite in layers.items():
        yield name, partial(layer_suite, settings)
    for name, suite in models.items() if is_kept or settings.device.type != "cpu" else ():
        yield name, partial(suite, settings, "memory kept" if is_kept else "default allocator")


def main() -> int:
    args = parse_arguments()
    device, seconds = torch.device(args.device), 0.2 if args.quick else 1.0
    if device.type == "cuda":
        use_a_side_stream(device)
    like_a_gpu = device.type == "cuda" or args.rehearse
    names = args.only or [name for name in SUITES if like_a_gpu or name not in GPU_SUITES]
    settings = layer_cases.Settings(device, args.quick, not (args.quick or args.no_compile))
    environment = report.environment(device)
    title = ", ".join(f"{key}: {value}" for key, value in environment.items() if value)
    print(title, report.HEADER, sep="\n\n")

    torch.manual_seed(0)
    journal, seconds = report.Journal(args.json, environment), 0 if args.rehearse else seconds
    for name, suite in suites(settings, names):
        with journal.attempt(name), ddpnorm.use_backend("native"):
            for case in suite():
                with journal.attempt(f"{case.group}, {case.name}"):
                    journal.add(measure(case, device, seconds * (1 if case.size else 5)))
                    if like_a_gpu and case.size:
                        journal.add(measure_replays(case, device, seconds))
    if "sync" in names:
        with journal.attempt("sync"):
            for row in sync_cases.run(settings, seconds):
                journal.add(row)
    rows = journal.rows
    print("", report.summary(rows), sep="\n")

    table = "\n".join([report.HEADER, *map(report.line, rows)])
    args.json.with_suffix(".md").write_text(f"{title}\n\n{report.summary(rows)}\n\n{table}\n")
    if importlib.util.find_spec("matplotlib"):
        machine = environment["gpu"] or f"{environment['cpu']}, {environment['threads']} threads"
        report.plot(rows, f"{machine}, torch {torch.__version__}", args.json.with_suffix(".png"))
    else:
        print("\nInstall matplotlib for the plot.")
    return 1 if journal.failures else 0


if __name__ == "__main__":
    sys.exit(main())
