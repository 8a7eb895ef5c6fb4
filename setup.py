"""Builds the native modules. One that can't be built is left out, and the cause is recorded."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))

from builder import cpu, cuda
from builder.ninja import BuildError

BUILDERS = {cpu.MODULE: cpu.build, cuda.MODULE: cuda.build}
# Listed as an extension, so that wheels and editable installs put it beside the modules.
RECORD = "_ddpnorm_build"


class BuildNative(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return f"{RECORD}.py" if fullname == RECORD else super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        failures = {}
        for name, build in BUILDERS.items():
            output = Path(self.get_ext_fullpath(name))
            output.unlink(missing_ok=True)
            try:
                if sys.platform != "linux":
                    raise BuildError("the kernels are built on Linux only")
                # Not for each Python, since only the bindings depend on which it is.
                build(Path(self.build_temp).with_name(f"objects{name}"), output)
            except BuildError as error:
                if name == cuda.MODULE and cuda.is_required():
                    raise CompileError(f"DDPNORM_CUDA=1 is set, but {error}") from error
                failures[name] = str(error)
                self.warn(f"installing without {name}: {error}")
        record = Path(self.get_ext_fullpath(RECORD))
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"failures = {failures!r}\n")


setup(
    ext_modules=[Extension(name, sources=[], optional=True) for name in (*BUILDERS, RECORD)],
    cmdclass={"build_ext": BuildNative},
    setup_requires=cuda.build_requirements(),
)
