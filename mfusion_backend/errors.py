"""The errors and warnings that mfusion raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mfusion_backend.torch_internals import ShortenTraceback

if TYPE_CHECKING:
    from mfusion_backend.ir.graph import Origin

SET_ASIDE = "mfusion_set_aside"  # in an FX node's `meta`: why it must run in PyTorch


class InvalidIR(ValueError):
    """A graph breaks a rule of the IR."""


class UserError(ShortenTraceback):
    """Dynamo wraps a backend's exceptions, unless they derive from `ShortenTraceback`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, first_useful_frame=None)


class OptionError(UserError, ValueError):
    """An unknown option, or a value that the option does not take."""


class FusionError(UserError):
    """A strict region cannot be one kernel."""


class PluginError(UserError):
    """A plugin cannot be loaded, fails, or does not fit where it is used."""


class AccuracyError(UserError):
    """With `check_accuracy=True`: a kernel's result differs from the reference's."""


class GraphTooLarge(UserError):
    """Compiling the graph would take hours."""


class FusionWarning(UserWarning):
    """A region was split into several launches."""


class GeneratorWarning(UserWarning):
    """mfusion failed to compile some ops, which run in PyTorch instead."""


class AccuracyWarning(UserWarning):
    """With `check_accuracy=True`: a kernel could not be checked."""


class GroupFailure(Exception):
    """Compiling the ops of `origins` failed, with the error that is this one's cause."""

    def __init__(self, origins: Iterable["Origin"]) -> None:
        super().__init__()
        self.origins = list(dict.fromkeys(origins))


def is_internal(error: BaseException) -> bool:
    """Whether `error` is mfusion's fault. A warning is raised only because the user asked so."""
    return isinstance(error, Exception) and not isinstance(error, UserError | MemoryError | Warning)


@contextmanager
def blaming(origins: Iterable["Origin"]) -> Iterator[None]:
    """Names the ops that should run in PyTorch if the block fails. The innermost block counts."""
    try:
        yield
    except Exception as error:
        if isinstance(error, GroupFailure) or not is_internal(error):
            raise
        raise GroupFailure(origins) from error
