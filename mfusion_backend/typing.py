"""Annotations that declare a function's tensors for `mfusion_backend.compile`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Union

import torch

__all__ = ["DTypeVar", "DimVar", "Tensor"]


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _dtype(given: object) -> torch.dtype:
    dtype = vars(torch).get(given.removeprefix("torch.")) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f'{given!r} is not a dtype; use one such as "float32" or torch.bfloat16')
    return dtype


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, repr=False)
class DimVar:
    """`DimVar("N")` is a size that may differ from call to call, and `DimVar(1024)` a fixed one.

    Axes with one name have one size, from `min` to `max`. Kernels are tuned for `typical`.
    """

    name: str | int
    min: int = 0
    max: int | None = None
    typical: int | None = None

    def __post_init__(self) -> None:
        if not (_is_size(self.name) or (isinstance(self.name, str) and self.name)):
            raise TypeError(f'DimVar takes a name such as "N", or a size from 0, not {self.name!r}')
        given = [x for x in (self.min, self.typical, self.max) if x is not None]
        if not all(map(_is_size, (self.min, *given))) or given != sorted(given):
            raise ValueError(
                f"DimVar({self.name!r}) needs whole numbers with 0 <= min <= typical <= max, but "
                f"has min={self.min!r}, typical={self.typical!r} and max={self.max!r}"
            )

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(f"a size cannot be computed from {self}. Give that axis its own DimVar")

    __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __add__

    def __repr__(self) -> str:
        return str(self.name)


@dataclass(frozen=True, init=False, repr=False)
class DTypeVar:
    """One of several dtypes, the same for all tensors that name it. Each gets its own kernels."""

    name: str
    dtypes: tuple[torch.dtype, ...]

    def __init__(self, name: str, *dtypes: str | torch.dtype) -> None:
        if not (isinstance(name, str) and dtypes) or isinstance(vars(torch).get(name), torch.dtype):
            raise TypeError('DTypeVar takes a name and dtypes: DTypeVar("T", "float32", "float16")')
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "dtypes", tuple(dict.fromkeys(map(_dtype, dtypes))))

    def __repr__(self) -> str:
        return f"{self.name}: {' | '.join(map(_dtype_name, self.dtypes))}"


@dataclass(frozen=True, init=False, repr=False)
class Tensor:
    """A tensor with any strides. Its `device` defaults to that of `compile`.

    With `train=True`, its gradient is compiled unless `requires_grad` is False.
    """

    shape: tuple[Any, ...]
    dtype: torch.dtype | DTypeVar
    device: torch.device | None
    requires_grad: bool

    def __init__(
        self,
        shape: Sequence[int | DimVar],
        dtype: str | torch.dtype | DTypeVar = torch.float32,
        *,
        device: str | torch.device | None = None,
        requires_grad: bool = True,
    ) -> None:
        if not isinstance(shape, list | tuple):
            raise TypeError(f"a Tensor's shape is a list, such as [N, 256], not {shape!r}")
        for size in shape:
            if not (_is_size(size) or isinstance(size, DimVar)):
                raise TypeError(f'a size is a whole number from 0 or a DimVar("N"), not {size!r}')
        sizes = (x.name if isinstance(x, DimVar) and _is_size(x.name) else x for x in shape)
        object.__setattr__(self, "shape", tuple(sizes))
        object.__setattr__(self, "dtype", dtype if isinstance(dtype, DTypeVar) else _dtype(dtype))
        object.__setattr__(self, "device", None if device is None else torch.device(device))
        object.__setattr__(self, "requires_grad", requires_grad)

    def __class_getitem__(cls, items: object) -> NoReturn:
        raise TypeError('Tensor is called, not indexed: Tensor([N, 256], "float32")')

    def __or__(self, other: Any) -> Any:
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        dtype = self.dtype if isinstance(self.dtype, DTypeVar) else _dtype_name(self.dtype)
        is_elsewhere = self.device is not None and self.device.type != "cpu"
        device = f", device={self.device}" if is_elsewhere else ""
        return f"Tensor({list(self.shape)}, {dtype}{device})"
