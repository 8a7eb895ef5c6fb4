"""The cases run every line of the kernels and of their launch code."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from builder.ninja import ROOT

from ..simulator.build import BUILD, KERNELS, build

pytestmark = [pytest.mark.cuda_sim, pytest.mark.toolchain]

# The counters are saved when the process ends. The memory checks are not compiled in, so lift them
# with a limit that skips no block.
_RUN_CASES = """
import sys, pathlib, torch
from tests.cuda.cases import SMALL_CASES, check
from tests.simulator.device import Backend, Device
from tests.support import FLOATS
torch.set_num_threads(1)
device = Device(pathlib.Path(sys.argv[1]))
with device.configured(last_blocks=1 << 20):
    for name, case in SMALL_CASES.items():
        for dtype in FLOATS if name.endswith(("one block", "small maps")) else FLOATS[:1]:
            check(case, Backend(device), dtype, offset=int("small maps" in name))
"""


def test_the_cases_run_every_line():
    sources = sorted(KERNELS.glob("*.cu"))
    module = build("coverage", sources, ["--coverage", "-O0", "-fno-sanitize=thread"])
    objects = BUILD / "objects"
    for counters in objects.glob("*.gcda"):
        counters.unlink()
    subprocess.run([sys.executable, "-c", _RUN_CASES, module], cwd=ROOT, check=True)

    command = ["gcov", "--json-format", "--stdout", *objects.glob("*.gcda")]
    runs = Counter()
    for report in subprocess.check_output(command, cwd=objects, text=True).splitlines():
        for file in json.loads(report)["files"]:
            for line in file["lines"] if file["file"].startswith(str(KERNELS)) else ():
                runs[file["file"], line["line_number"]] += line["count"] != 0
    assert {file for file, _ in runs} >= {*map(str, sources), str(KERNELS / "batch_tiling.h")}
    missed = [
        (KERNELS / file).read_text().splitlines()[n - 1] for file, n in runs if not runs[file, n]
    ]
    assert [line for line in missed if "throw " not in line] == []
