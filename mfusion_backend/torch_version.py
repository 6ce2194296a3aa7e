"""The torch versions that mfusion is tested with, and the error for those that it cannot use."""

from typing import Any, NoReturn

import torch

OLDEST_TESTED_VERSION = (2, 11)
NEWEST_TESTED_VERSION = (2, 16)

_MINOR_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
IS_TESTED_TORCH = OLDEST_TESTED_VERSION <= _MINOR_VERSION <= NEWEST_TESTED_VERSION


class UnsupportedTorchError(RuntimeError):
    """The installed torch lacks a name or a behaviour that a feature of mfusion needs."""


def describe_tested_versions() -> str:
    return "torch {}.{} to {}.{}".format(*OLDEST_TESTED_VERSION, *NEWEST_TESTED_VERSION)


def reject_torch(feature: str, cause: str) -> NoReturn:
    """Raises the error that says which torch versions `feature` needs."""
    major, minor = NEWEST_TESTED_VERSION
    requirement = "torch>={}.{},<{}.{}".format(*OLDEST_TESTED_VERSION, major, minor + 1)
    raise UnsupportedTorchError(
        f"mfusion's {feature} needs {describe_tested_versions()}, and does not work with torch "
        f'{torch.__version__}: {cause}. Upgrade mfusion, or run: pip install "{requirement}"'
    )


def make_placeholder(path: str, feature: str) -> Any:
    """Returns a class that replaces the missing object at `path`, and raises when it is used.

    It can be imported, subclassed and named in an annotation or an `except` clause, so the
    features other than `feature` keep working.
    """

    def reject(*args: Any, **kwargs: Any) -> NoReturn:
        reject_torch(feature, f"it has no {path}")

    def get_attribute(cls: type, name: str) -> NoReturn:
        if name.startswith("__"):  # probed by dataclasses, typing and inspect
            raise AttributeError(name)
        reject()

    methods = {"__call__": reject, "__instancecheck__": reject, "__getattr__": get_attribute}
    return type("Missing", (type,), methods)(path, (Exception,), {})
