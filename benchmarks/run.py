"""ddpnorm beside stock torch, on this machine. docs/benchmarks.md explains the method.

python benchmarks/run.py --quick
"""

import argparse
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

import layer_cases
import model_cases
import report
import sync_cases
import torch
from timing import Case, keep_freed_memory, measure

import ddpnorm

LAYER_SUITES = {
    "spectral": layer_cases.spectral_norm,
    "batch": layer_cases.batch_norm,
    "eval": layer_cases.batch_norm_eval,
    "variants": layer_cases.variants,
    "scaling": layer_cases.scaling,
}
MODEL_SUITES = {
    "model": model_cases.discriminator,
    "penalty": model_cases.penalty,
    "compile": model_cases.under_compile,
}
SUITES = [*MODEL_SUITES, *LAYER_SUITES, "sync"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time ddpnorm beside stock torch.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="a few shapes, and no compiling")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SUITES,
        default=SUITES,
        metavar="SUITE",
        help=f"any of: {', '.join(SUITES)}",
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("out/benchmarks.json"),
        metavar="FILE",
        help="the table (.md) and the plot (.png) go beside it",
    )
    return parser.parse_args()


def cases(settings: layer_cases.Settings, suites: list[str]) -> Iterator[Case]:
    models = [MODEL_SUITES[name] for name in suites if name in MODEL_SUITES]
    for suite in models:
        yield from suite(settings, "default allocator")
    if keep_freed_memory() and settings.device.type == "cpu":
        for suite in models:
            yield from suite(settings, "memory kept")
    for name in suites:
        if name in LAYER_SUITES:
            yield from LAYER_SUITES[name](settings)


def main() -> None:
    args = parse_arguments()
    device, seconds = torch.device(args.device), 0.2 if args.quick else 1.0
    settings = layer_cases.Settings(device, args.quick, not (args.quick or args.no_compile))
    environment = report.environment(device)
    title = ", ".join(f"{key}: {value}" for key, value in environment.items() if value)
    print(title, report.HEADER, sep="\n\n")

    torch.manual_seed(0)
    rows = []
    with ddpnorm.use_backend("native"):
        for case in cases(settings, args.only):
            rows.append(measure(case, device, seconds * (1 if case.size else 5)))
            print(report.line(rows[-1]), flush=True)
    if "sync" in args.only:
        for row in sync_cases.run(settings, seconds):
            rows.append(row)
            print(report.line(row))
    print("", report.summary(rows), sep="\n")

    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1))
    table = "\n".join([report.HEADER, *map(report.line, rows)])
    args.json.with_suffix(".md").write_text(f"{title}\n\n{report.summary(rows)}\n\n{table}\n")
    if importlib.util.find_spec("matplotlib"):
        machine = environment["gpu"] or f"{environment['cpu']}, {environment['threads']} threads"
        report.plot(rows, f"{machine}, torch {torch.__version__}", args.json.with_suffix(".png"))
    else:
        print("\nInstall matplotlib for the plot.")


if __name__ == "__main__":
    main()
