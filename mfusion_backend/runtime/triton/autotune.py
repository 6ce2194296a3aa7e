"""Chooses among versions of a kernel by timing them on the device."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import SizeType, TensorType
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.runtime import cache
from mfusion_backend.runtime.device import indexed, using
from mfusion_backend.runtime.device_kernel import Binary
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton.binaries import build, build_all
from mfusion_backend.runtime.triton.errors import DoesNotFit
from mfusion_backend.runtime.triton.modules import Definition
from mfusion_backend.schedule.plan import HostScalar, Launch, Plan, Slot, TritonCode

_BUDGET_MS = 20.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
# A rival must win by more than the noise of the clocks and the resolution of events.
_CLEAR_RATIO, _CLEAR_MS = 0.97, 0.0003
# Clearing this much takes the device longer than the host needs to launch a kernel.
_LEAST_FLUSH_BYTES = 128 << 20


class _CannotTimeNow(Exception):
    """Keeps a choice that was not measured out of the cache."""


def fastest(
    candidates: Sequence[TritonCode], hints: Bindings, chip: Chip, device: torch.device
) -> TritonCode:
    """The first candidate that fits, unless another is clearly faster at the hinted sizes.

    Raises `DoesNotFit` if none fits. Kernels run on zeroed buffers of their own, and only if no
    check inside them can fail.
    """
    device = indexed(device)

    def measure() -> bytes:
        return b"%d" % _measure(candidates, hints, chip, device)

    if len(candidates) > 1 and all(_can_run_on_scratch(code, hints) for code in candidates):
        with contextlib.suppress(_CannotTimeNow):
            return candidates[int(cache.cached(_key(candidates, hints, chip), measure))]
    for code in candidates[:-1]:
        with contextlib.suppress(DoesNotFit):
            build(code, chip, device, uses_cache=True)
            return code
    build(candidates[-1], chip, device, uses_cache=True)
    return candidates[-1]


def _can_run_on_scratch(code: TritonCode, hints: Bindings) -> bool:
    values = [span for _, span in code.buffers]
    values += [value for program in code.programs for value in (*program.arguments, program.grid)]
    symbols = (value.free_symbols for value in values if isinstance(value, sympy.Expr))
    return not code.failures and all(needed <= hints.keys() for needed in symbols)


def _key(candidates: Sequence[TritonCode], hints: Bindings, chip: Chip) -> list[str]:
    import triton

    parts = ["autotune", triton.__version__, repr(chip)]
    for code in candidates:
        parts += [repr((Definition.of(p), p.arguments, p.grid)) for p in code.programs]
        # Sizes within a factor of two share a choice.
        parts.append(repr([sizes.evaluate(span, hints).bit_length() for _, span in code.buffers]))
    return parts


def _measure(
    candidates: Sequence[TritonCode], hints: Bindings, chip: Chip, device: torch.device
) -> int:
    """The position of the winner."""
    backend = torch.get_device_module(device)
    with using(device):
        if backend.is_current_stream_capturing():
            raise _CannotTimeNow
        outcomes = build_all(candidates, chip, device, uses_cache=True)
        binaries = {n: binary for n, binary in enumerate(outcomes) if isinstance(binary, Binary)}
        if not binaries:
            assert isinstance(outcomes[0], DoesNotFit)
            raise outcomes[0]
        if len(binaries) == 1:
            return next(iter(binaries))
        try:
            times = _time(
                [(candidates[n], binary) for n, binary in binaries.items()], hints, device
            )
        except torch.OutOfMemoryError:
            raise _CannotTimeNow from None
    return list(binaries)[clear_winner(times)]


def clear_winner(milliseconds: Sequence[float]) -> int:
    first, least = milliseconds[0], min(milliseconds)
    return milliseconds.index(least) if least < min(first * _CLEAR_RATIO, first - _CLEAR_MS) else 0


def _time(
    kernels: Sequence[tuple[TritonCode, Binary]], hints: Bindings, device: torch.device
) -> list[float]:
    """The median milliseconds of each kernel. They take turns, so that drift is shared."""
    backend = torch.get_device_module(device)
    cache_bytes = getattr(backend.get_device_properties(device.index), "L2_cache_size", 0)
    flush_bytes = max(2 * cache_bytes, _LEAST_FLUSH_BYTES)
    codes = [code for code, _ in kernels]
    scratch = _scratch(codes, hints, device, reserved_bytes=flush_bytes)
    flush = torch.empty(flush_bytes // 4, dtype=torch.int32, device=device)
    runs = [_bind(code, binary, scratch, hints, device) for code, binary in kernels]

    def rounds(count: int) -> tuple[list[list[float]], float]:
        """The times of each kernel, and of everything together."""
        pairs = [[backend.Event(enable_timing=True) for _ in range(2)] for _ in runs * count]
        for run, (start, end) in zip(runs * count, pairs, strict=True):
            flush.zero_()  # evicts the operands, and lets the host run ahead of the device
            start.record()
            run()
            end.record()
        pairs[-1][1].synchronize()
        times = [start.elapsed_time(end) for start, end in pairs]
        return [times[n :: len(runs)] for n in range(len(runs))], pairs[0][0].elapsed_time(end)

    for run in runs:
        run()  # a first launch may move the code to the device
    _, one_round = rounds(1)
    times, _ = rounds(min(max(int(_BUDGET_MS / one_round), _LEAST_ROUNDS), _MOST_ROUNDS))
    return [statistics.median(samples) for samples in times]


def _scratch(
    codes: Sequence[TritonCode], hints: Bindings, device: torch.device, *, reserved_bytes: int
) -> dict[tuple[int, torch.dtype], torch.Tensor]:
    """Zeroed buffers by position and dtype, each large enough for all the kernels."""
    lengths: dict[tuple[int, torch.dtype], int] = {}
    for code in codes:
        for position, (dtype, span) in enumerate(code.buffers):
            length = max(sizes.evaluate(span, hints), lengths.get((position, dtype), 1))
            lengths[position, dtype] = length
    needed = sum(length * dtype.itemsize for (_, dtype), length in lengths.items())

    backend = torch.get_device_module(device)
    idle = backend.memory_reserved(device.index) - backend.memory_allocated(device.index)
    if needed + reserved_bytes > backend.mem_get_info(device.index)[0] + idle:
        raise _CannotTimeNow
    on_host = codes[0].buffers_passed_as(HostScalar)
    return {
        (position, dtype): torch.zeros(
            length, dtype=dtype, device="cpu" if position in on_host else device
        )
        for (position, dtype), length in lengths.items()
    }


def _bind(
    code: TritonCode,
    binary: Binary,
    scratch: dict[tuple[int, torch.dtype], torch.Tensor],
    hints: Bindings,
    device: torch.device,
) -> Callable[[], Any]:
    """A call that launches the kernel as a plan does."""
    tensors = [scratch[position, dtype] for position, (dtype, _) in enumerate(code.buffers)]
    buffers = [Slot(TensorType(t.dtype, (len(t),), (1,), on_host=t.is_cpu)) for t in tensors]
    inputs = [*buffers, *(Slot(SizeType(symbol)) for symbol in hints)]
    launch = Launch(dataclasses.replace(code, workspaces=()), tuple(buffers), ())  # among `tensors`
    runner = link(Plan(inputs, [launch], []), lambda _: binary, device=device)
    return functools.partial(runner, *tensors, *hints.values())
