"""The options of `torch.compile(..., options=...)` and of `explain`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from mfusion_backend.codegen.chips import ascend_chip
from mfusion_backend.errors import OptionError


@dataclass(frozen=True)
class Options:
    kernel_generator: Literal["auto", "cpu", "triton", "ascendc"] = "auto"
    soc: str | None = None
    precision: Literal["eager", "fast"] = "eager"
    freeze: Literal[False, True] = False
    auto_fuse: Literal[True, False] = True
    plugins: Any = None  # a folder, a file, a module or a plugin, or a list of these
    check_accuracy: Literal[False, True] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, valid = getattr(self, field.name), get_args(field.type)
            if field.name == "soc":
                if value is not None:
                    ascend_chip(value)
            elif valid and not any(
                value == option and type(value) is type(option) for option in valid
            ):
                raise OptionError(f"{field.name}={value!r} is not valid; use one of {_list(valid)}")

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> Self:
        if options is not None and not isinstance(options, Mapping):
            raise OptionError(f"options must be a dict, not {type(options).__name__}")
        names = tuple(field.name for field in fields(cls))
        if "post_grad_custom_pre_pass" in (options or {}):
            raise OptionError('these options are for Inductor; leave out backend="mfusion"')
        for name in options or {}:
            if name not in names:
                raise OptionError(f"mfusion has no option {name!r}; the options are {_list(names)}")
        return cls(**(options or {}))


def _list(items: tuple[Any, ...]) -> str:
    return ", ".join(map(repr, items))
