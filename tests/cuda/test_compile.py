"""What nvcc makes of the kernels, for GPUs from Turing to Blackwell."""

import os
import re
import subprocess

import pytest
import torch

from builder import cuda, cuda_architectures, cuda_toolkit
from ddpnorm.backends import loader, self_check
from ddpnorm.backends.native import Native

from . import sass

pytestmark = pytest.mark.toolchain

_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0 10.0 12.0"
_WRITERS = re.compile("_gradient_kernel|spectral_norm_kernel")
_COUNTED = ("sm_80", "sm_89", "sm_90")  # A100, RTX 4090, H100


@pytest.mark.parametrize("source", sorted(cuda.SOURCES.glob("*.cu")), ids=lambda path: path.stem)
def test_what_nvcc_makes_of(nvcc, source, tmp_path):
    """One test for each file, since compiling it takes far longer than any check."""
    known = cuda_toolkit.architectures(nvcc)
    targets = cuda_architectures.choose(_ARCHITECTURES, (), known)
    flags = [*cuda_architectures.flags(targets, known), "-Werror=all-warnings", "-Xptxas=-v"]
    command = cuda.compile_command(nvcc, *flags, "--keep", "--fatbin", source)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    names = {name for ptx in tmp_path.glob("*.ptx") for name in _check_ptx(ptx.read_text())}
    report = (
        r"entry function '(\w+)' for '(\w+)'\n.*\n"
        r"\s*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    )
    usage = {(name, gpu): sizes for name, gpu, *sizes in re.findall(report, result.stderr)}
    assert names
    assert usage.keys() == {(name, str(target)) for name in names for target in targets}
    assert {key: sizes for key, sizes in usage.items() if sizes != ["0", "0", "0"]} == {}

    check = _check_batch_norm if source.stem.startswith("batch") else _check_spectral_norm
    for gpu in _COUNTED:
        (cubin,) = tmp_path.glob(f"*.{gpu}.cubin")
        kernels = sass.kernels(cubin)
        assert len(kernels) == len(names)
        check(kernels)


def _check_ptx(text):
    """No local memory or atomics, and 16-byte accesses to weights. Yields each kernel's name."""
    assert not re.search(r"\.local\b|\batom\.|\bred\.", text)
    for name, body in re.findall(r"\.entry (\w+)\((.*?)^}", text, re.DOTALL | re.MULTILINE):
        yield name
        assert (
            re.search("merge_|plan_kernel|end_stage|BatchTile", name) or "ld.global.nc.v4." in body
        ), name
        assert not _WRITERS.search(name) or re.search(r"st\.global\.(v4\.|v2\.f64)", body), name


def _check_batch_norm(kernels):
    passes = {name: kernel for name, kernel in kernels.items() if "BatchTile" in name}
    assert len(passes) == 3 * 3 * 3 + 1  # types, packings and kinds, and float64
    for name, kernel in passes.items():
        is_wide, is_own = "elements" not in name, "any" not in name
        assert len(kernel.loops) >= 2, name
        for loop in kernel.loops:
            sizes = [size for each in loop.instructions if (size := each.loaded_bytes)]
            assert (set(sizes) == {16}) == is_wide, name
            assert loop.bytes_in_flight >= max(sum(sizes), 4 * sizes[0]) * sass.THREADS, name
            assert "double" in name or not any(each.is_float64 for each in loop.instructions), name
            if is_own:
                assert not any(each.divides for each in loop.instructions), name
            if is_own and is_wide:
                assert loop.bytes_in_flight >= 48 * 1024, name
                assert loop.stores or loop.instructions_for_16_bytes <= 60, name
        stores = {each.operation for loop in kernel.loops for each in loop.instructions}
        assert not is_wide or {op for op in stores if op.startswith("STG")} == {"STG.E.128"}, name


def _check_spectral_norm(kernels):
    for name, kernel in kernels.items():
        if "plan_kernel" in name:
            continue  # which divides `target` by `eps`, once for each layer
        assert kernel.loops, name
        if "double" in name:
            steps = [each for loop in kernel.loops for each in loop.instructions]
            assert not any("64H" in each.operation for each in steps), name
        else:  # it converts a float64 option or buffer, and computes nothing with one
            float64 = {each.operation for each in kernel.instructions if each.is_float64}
            assert all(operation.startswith("F2F") for operation in float64), name


@pytest.fixture
def module():
    try:
        return loader.load("cuda")
    except loader.Unavailable as error:
        if os.environ.get("DDPNORM_CUDA") == "1":
            raise
        pytest.skip(str(error))


def test_the_module_links_no_cuda_library_and_exports_no_runtime(module):
    assert "libcud" not in subprocess.check_output(["ldd", module.__file__], text=True)
    exports = subprocess.check_output(["nm", "-D", "--defined-only", module.__file__], text=True)
    assert "PyInit__ddpnorm_cuda" in exports
    assert "cudaLaunchKernel" not in exports
    assert all(re.fullmatch(r"(sm|compute)_\d+", target) for target in module.targets())


@pytest.mark.skipif(cuda_toolkit.driver().version > (0, 0), reason="this machine has a driver")
def test_the_module_raises_without_a_driver(module):
    with pytest.raises(RuntimeError, match="NVIDIA driver"):
        self_check.check(Native(module), torch.device("cpu"))
