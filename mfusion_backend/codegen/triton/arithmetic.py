"""The pointwise primitives, casts, reductions and scans in Triton, with eager's semantics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.codegen.triton.tiles import Lines, Tile, as_literal, call, constant, tl_type
from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import identity
from mfusion_backend.schedule.nodes import Axis

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ANY = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in (_OPERATORS | _COMPARISONS).items()},
    "abs": "tl.abs({0})",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
}
_INTEGER = {
    "neg": "0 - {0}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "div": "{0} // {1}",  # both truncate, as in C
    "rem": "{0} % {1}",
}
_BOOL = {"maximum": "{0} | {1}", "minimum": "{0} & {1}", "ne": "{0} ^ {1}", "eq": "~({0} ^ {1})"}
_BOOL |= {"lt": "~{0} & {1}", "le": "~{0} | {1}", "where": "({0} & {1}) | (~{0} & {2})"}
_REAL = {
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "libdevice.rint({0})",
    "rem": "libdevice.fmod({0}, {1})",
    "fma": "tl.fma({0}, {1}, {2})",
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
}
_ROUNDED_FP32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}  # not estimates
_ASCEND = {
    **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "sin", "cos", "erf")},
    "rsqrt": "tl.div_rn(1.0, tl.sqrt_rn({0}))",  # the instruction is only good to 1e-4
}


class Arithmetic:
    def __init__(self, lines: Lines, chip: Chip, fast: bool) -> None:
        self._lines = lines
        self._chip = chip
        self._fast = fast
        self.order: Sequence[Axis] = ()  # of the dimensions of the current section's blocks
        self.block_name: Callable[[Axis], str] = str

    @contextmanager
    def ordered(self, axes: Sequence[Axis]) -> Iterator[None]:
        """For a block with other dimensions than the section's."""
        usual, self.order = self.order, axes
        yield
        self.order = usual

    def axes_of(self, *tiles: Tile) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.order if any(axis in tile.axes for tile in tiles))

    def shape(self, axes: tuple[Axis, ...]) -> str:
        return f"({', '.join(map(self.block_name, axes))}{',' * (len(axes) == 1)})"

    def format(self, template: str, dtype: torch.dtype, *operands: Tile) -> Tile:
        """Assigns `template`, with its operands broadcast against each other."""
        axes = self.axes_of(*operands)
        may_be_bare = "libdevice" not in template and any(x.number is None for x in operands)
        texts = [(may_be_bare and as_literal(x)) or x.over(axes) for x in operands]
        expression = template.format(*texts)
        if dtype == torch.bool and not axes and operands[0].dtype.is_floating_point:
            # The interpreter gives a comparison of scalars their type, not bool.
            expression = f"tl.where({expression}, 1, 0) != 0"
        return Tile(self._lines.assign(expression), dtype, axes)

    def broadcast(self, tile: Tile, axes: tuple[Axis, ...]) -> Tile:
        if tile.axes == axes:
            return tile
        return Tile(f"tl.broadcast_to({tile.over(axes)}, {self.shape(axes)})", tile.dtype, axes)

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> Tile:
        if dtype == torch.bfloat16:
            return self.cast(constant(value, torch.float32), dtype)
        return constant(value, dtype)

    def apply(self, name: str, *operands: Tile) -> Tile:
        dtype = operands[-1].dtype
        result = torch.bool if POINTWISE[name].gives_bool else dtype
        if name in ("maximum", "minimum"):  # as at the padded border of a pooling window
            for neutral, other in (operands, operands[::-1]):
                if neutral.number == identity(name, dtype):
                    return other
        if dtype == torch.bool:
            return self.format(_BOOL.get(name) or _ANY[name], result, *operands)
        if name == "where":
            return self.format(_ANY[name], dtype, *operands)
        if dtype.is_floating_point:
            return self._real(name, result, *operands)
        if dtype.itemsize < 4:  # the NPU's narrow arithmetic goes through floats, and saturates
            wide = [self.cast(x, torch.int32) for x in operands]
            return self.cast(self._integer(name, 8 * dtype.itemsize, *wide), result)
        return self._integer(name, 8 * dtype.itemsize, *operands)

    def _real(self, name: str, result: torch.dtype, *operands: Tile) -> Tile:
        dtype = operands[-1].dtype
        if name in ("signbit", "copysign"):
            integer = torch.int32 if dtype == torch.float32 else torch.int64
            *magnitude, sign = (self.bitcast(x, integer) for x in operands)
            if name == "signbit":
                return self.apply("lt", sign, constant(0, integer))
            limits = torch.iinfo(integer)
            parts = zip((*magnitude, sign), (limits.max, limits.min), strict=True)
            bits = (self.apply("and", x, constant(mask, integer)) for x, mask in parts)
            return self.bitcast(self.apply("or", *bits), dtype)
        templates = _ANY | _REAL
        if dtype == torch.float32 and not self._fast:
            templates |= _ROUNDED_FP32
        if self._chip.backend == "npu":
            templates |= _ASCEND
        if (template := templates.get(name, "libdevice")).startswith(("libdevice", "tl.fma")):
            axes = self.axes_of(*operands)
            operands = tuple(self.broadcast(x, axes) for x in operands)
        if template == "libdevice":
            template = call(f"libdevice.{name}", (f"{{{n}}}" for n in range(len(operands))))
        return self.format(template, result, *operands)

    def _integer(self, name: str, bits: int, *operands: Tile) -> Tile:
        dtype, last = operands[-1].dtype, operands[-1]
        if name in ("div", "rem") and not last.number:
            is_zero = self.apply("eq", last, constant(0, dtype))
            operands = operands[0], self.apply("where", is_zero, constant(1, dtype), last)
        if name in ("shl", "shr"):
            return self._shift(name, bits, *operands)
        result = torch.bool if POINTWISE[name].gives_bool else dtype
        return self.format(_INTEGER.get(name) or _ANY[name], result, *operands)

    def _typed(self, tile: Tile) -> Tile:
        return Tile(tile.text, tile.dtype, tile.axes)

    def _shift(self, name: str, bits: int, value: Tile, count: Tile) -> Tile:
        """A count out of range shifts every bit out."""
        dtype, template = value.dtype, "{0} << {1}" if name == "shl" else "{0} >> {1}"
        if count.number is not None and 0 <= count.number < bits:
            return self.format(template, dtype, value, count)
        fits = self.format(f"({{0}} >= 0) & ({{0}} < {bits})", torch.bool, self._typed(count))
        count = self.apply("where", fits, count, constant(bits - 1, dtype))
        shifted = self.format(template, dtype, value, count)
        if name == "shr":
            beyond = self.format("{0} >> 1", dtype, shifted)
        return self.apply("where", fits, shifted, beyond if name == "shr" else constant(0, dtype))

    def cast(self, tile: Tile, dtype: torch.dtype) -> Tile:
        source = tile.dtype
        if source == dtype:
            return tile
        if tile.narrow is not None:
            return self.cast(tile.narrow, dtype)
        if (
            tile.number is not None
            and not source.is_floating_point
            and dtype == torch.int32
            and abs(tile.number) < 2**31
        ):
            return constant(int(tile.number), dtype)
        if torch.float32 not in (source, dtype) and not {source, dtype}.isdisjoint(HALF_TYPES):
            return self.cast(self.cast(tile, torch.float32), dtype)
        tile = self._typed(tile)
        if dtype == torch.bool:
            return self.format("{0} != 0", dtype, tile)
        if torch.bfloat16 in (source, dtype):
            return self.format(
                "to_bf16({0})" if source == torch.float32 else "from_bf16({0})", dtype, tile
            )
        if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            tile = self.cast(tile, torch.int32)  # eager wraps, where a direct cast would saturate
        text = f"{tile.text}.to({tl_type(dtype)})"
        if (source, dtype) == (torch.int32, torch.int64):  # often only `narrow` is ever used
            return Tile(text, dtype, tile.axes, narrow=tile)
        return Tile(self._lines.assign(text), dtype, tile.axes)

    def bitcast(self, tile: Tile, dtype: torch.dtype) -> Tile:
        return self.format(f"{{0}}.to({tl_type(dtype)}, bitcast=True)", dtype, self._typed(tile))

    def reduce(self, combine: str, tile: Tile, axes: frozenset[Axis]) -> Tile:
        dtype = tile.dtype
        if not axes.intersection(tile.axes):
            return tile
        if dtype.itemsize < 4:
            wide = torch.float32 if dtype == torch.bool else torch.int32
            return self.cast(self.reduce(combine, self.cast(tile, wide), axes), dtype)
        function = {"add": "tl.sum({0}, {1})", "mul": "tl.reduce({0}, {1}, multiply)"}.get(
            combine,
            f"tl.reduce({{0}}, {{1}}, {combine})",  # tl.max and tl.min skip NaN
        )
        text, kept = tile.text, list(tile.axes)
        for axis in [axis for axis in tile.axes if axis in axes]:  # across rows is the cheap way
            text = function.format(text, kept.index(axis))
            kept.remove(axis)
        return Tile(self._lines.assign(text), dtype, tuple(kept))

    def scan(self, combine: str, tile: Tile, axis: Axis, *, is_padded: bool = False) -> Tile:
        """`is_padded` says that a strided transfer may pass its layout on to the block."""
        dtype = tile.dtype
        if axis not in tile.axes:
            return tile
        if dtype.itemsize < 4:
            return self.cast(self.scan(combine, self.cast(tile, torch.int32), axis), dtype)
        function = {"add": "tl.cumsum({0}, {1})", "mul": "tl.cumprod({0}, {1})"}.get(
            combine, f"tl.associative_scan({{0}}, {{1}}, {combine})"
        )
        position, rank = tile.axes.index(axis), len(tile.axes)
        if self._chip.backend == "npu" and 0 < position == rank - 1:
            # Along the last axis the scan would be a scalar loop.
            swap = (*range(rank - 2), rank - 1, rank - 2)
            swapped = function.format(f"tl.permute({tile.text}, {swap})", rank - 2)
            text = f"tl.permute({swapped}, {swap})"
        elif self._chip.is_910 and rank == 1 and (is_padded or not dtype.is_floating_point):
            # So would a scan of a single row of these, but not one down two equal columns.
            columns = f"tl.broadcast_to({tile.text}[:, None], ({self.block_name(axis)}, 2))"
            text = f"tl.split({function.format(columns, 0)})[0]"
        else:
            text = function.format(tile.text, position)
        return Tile(self._lines.assign(text), dtype, tile.axes)
