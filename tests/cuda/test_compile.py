"""What nvcc makes of the kernels, for GPUs from Turing to Blackwell."""

import os
import re
import subprocess

import pytest
import torch

from builder import cuda, cuda_architectures, cuda_toolkit
from ddpnorm.backends import loader, self_check
from ddpnorm.backends.native import Native

pytestmark = pytest.mark.toolchain

_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0 10.0 12.0"
_WRITERS = re.compile("normalise_kernel|_gradient_kernel|spectral_norm_kernel")


@pytest.mark.parametrize("source", sorted(cuda.SOURCES.glob("*.cu")), ids=lambda path: path.stem)
def test_no_spills_no_local_memory_no_atomics_and_16_byte_accesses(nvcc, source, tmp_path):
    known = cuda_toolkit.architectures(nvcc)
    targets = cuda_architectures.choose(_ARCHITECTURES, (), known)
    flags = [*cuda_architectures.flags(targets, known), "-Werror=all-warnings", "-Xptxas=-v"]
    command = cuda.compile_command(nvcc, *flags, "--keep", "--fatbin", source)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    kernels = set()
    for ptx in tmp_path.glob("*.ptx"):
        text = ptx.read_text()
        assert not re.search(r"\.local\b|\batom\.|\bred\.", text)
        for name, body in re.findall(r"\.entry (\w+)\((.*?)^}", text, re.DOTALL | re.MULTILINE):
            kernels.add(name)
            assert re.search("merge_|plan_kernel", name) or "ld.global.nc.v4." in body, name
            assert not _WRITERS.search(name) or re.search(r"st\.global\.(v4\.|v2\.f64)", body), name

    report = (
        r"entry function '(\w+)' for '(\w+)'\n.*\n"
        r"\s*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    )
    usage = {(name, gpu): sizes for name, gpu, *sizes in re.findall(report, result.stderr)}
    assert kernels
    assert usage.keys() == {(name, str(target)) for name in kernels for target in targets}
    assert {key: sizes for key, sizes in usage.items() if sizes != ["0", "0", "0"]} == {}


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
