"""Says which package to install when a framework is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(package: str, title: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"ddpnorm.{package} needs {title}: pip install {package.replace('_', '-')}"
        raise ModuleNotFoundError(message, name=package) from error
