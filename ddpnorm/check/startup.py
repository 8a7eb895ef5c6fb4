"""Starts the check in a new interpreter, if and when that imports torch.

A copy of this file is that interpreter's `sitecustomize`, so it can import nothing of ddpnorm's.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any


class _AfterImport:
    """Starts the check once torch has been imported, or ddpnorm if it is that which imports it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in ("torch", "ddpnorm") or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_start(module: Any) -> None:
            is_outermost = self in sys.meta_path and module.__name__ == name
            if is_outermost:
                sys.meta_path.remove(self)
            execute(module)
            if is_outermost:
                self._start()

        spec.loader.exec_module = execute_and_start
        return spec

    def _start(self) -> None:
        try:
            importlib.import_module("ddpnorm.check.processes").watch_this_child(self._folder)
        except Exception as error:  # it may be another environment's interpreter
            if os.path.isdir(self._folder):
                with open(os.path.join(self._folder, "unchecked"), "w") as file:
                    file.write(repr(error))


def _run_the_hidden_sitecustomize(folder: str) -> None:
    sys.path.remove(folder)
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport(os.path.dirname(__file__)))
    _run_the_hidden_sitecustomize(os.path.dirname(__file__))
