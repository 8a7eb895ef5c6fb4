"""The kernels' tests can fail: breaking the kernels on purpose turns them red."""

import re
import shutil

import pytest

from .. import simulator
from ..simulator.build import BUILD, KERNELS, build
from ..simulator.device import Backend, Device
from .cases import CASES, check

pytestmark = [pytest.mark.cuda_sim, pytest.mark.toolchain]

BARRIERS = [
    (path.name, number)
    for path in sorted(KERNELS.iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]

# A read past an array's end lands in another array if the allocator has put one there.
OVERRUN = "out of bounds|__ldg from .*, which is not read-only"

# name: (file, text, its replacement, how a test fails)
MUTATIONS = {
    "load_tail": ("weight_pack.cuh", "i < place.size ?", "place.size ?", OVERRUN),
    "store_tail": ("weight_pack.cuh", "if (i < place.size) address", "address", "race on output"),
    "alignment": ("weight_pack.cuh", "% sizeof(Pack)", "% sizeof(T)", "misaligned"),
    "walk_tail": (
        "batch_tile.cuh",
        "if (i < count) fetched",
        "if (i <= count) fetched",
        OVERRUN,
    ),
    "count": ("batch_norm_forward.cu", " && !reads_count;", ";", "not close"),
    "merge": ("batch_moments.cuh", "large.count * step", "small.count * step", "not close"),
}


def first_failure(backend, prefix=""):
    for name, case in CASES.items():
        if name.startswith(prefix):
            try:
                check(case, backend)
            except (AssertionError, RuntimeError) as error:
                return str(error)
    return "every case passed"


@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_every_barrier_is_needed(simulated, file, line):
    prefix = "spectral" if re.match("spectral|layer_list", file) else ""
    with simulated.configured(dropped_file=file.encode(), dropped_line=line):
        failure = first_failure(simulator.backend(), prefix)
    assert re.search("race on|read of unwritten", failure), failure


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name):
    file, text, replacement, symptom = MUTATIONS[name]
    folder = shutil.copytree(KERNELS, BUILD / "mutants" / name, dirs_exist_ok=True)
    source = (folder / file).read_text()
    assert source.count(text) == 1
    (folder / file).write_text(source.replace(text, replacement))
    # The cases are run in float32, so the other types needn't be compiled.
    numbers = folder / "numbers.cuh"
    numbers.write_text(re.sub(r".*DType.*return body\((?!float).*\n", "", numbers.read_text()))

    kind = "spectral" if file.startswith("weight") else "batch"
    mutant = Device(build(f"mutant_{name}", [folder / f"{kind}_norm_forward.cu"]))
    failure = first_failure(Backend(mutant), f"{kind} norm")
    assert re.search(symptom, failure), failure
