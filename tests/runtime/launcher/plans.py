"""Plans built by hand around a few scalar kernels."""

import functools
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.sizes import Size
from mfusion_backend.runtime import jit
from mfusion_backend.runtime.launcher import link
from mfusion_backend.schedule.plan import Call, Code, Launch, Plan, Routine, Slot

N, M = sizes.symbol("n"), sizes.symbol("m")
LONG = 10**7  # nanoseconds of work: enough for every thread, and to release the GIL


def routine(name: str, body: str) -> str:
    """Runs `body` for each task `%i`. `%pK` is buffer K, and `%eK` its 4-byte element `%i`."""
    pointers = "".join(
        f"%at{k} = getelementptr ptr, ptr %buffers, i64 {k}\n%p{k} = load ptr, ptr %at{k}\n"
        f"%e{k} = getelementptr i32, ptr %p{k}, i64 %i\n"
        for k in range(3)
        if f"%p{k}" in body or f"%e{k}" in body
    )
    return f"""
    define i32 @{name}(ptr %buffers, ptr %sizes, ptr %scratch, i64 %first, i64 %end) {{
    entry:
      br label %task
    task:
      %i = phi i64 [%first, %entry], [%next, %done]
      {pointers}{body}
      br label %done
    done:
      %next = add i64 %i, 1
      %more = icmp slt i64 %next, %end
      br i1 %more, label %task, label %exit
    exit:
      ret i32 0
    }}"""


def record(value: str) -> str:
    return f"%to = getelementptr i64, ptr %p0, i64 %i\nstore i64 {value}, ptr %to"


ROUTINES = {
    "add": """%a = load float, ptr %e0
        %b = load float, ptr %e1
        %sum = fadd float %a, %b
        store float %sum, ptr %e2""",
    "twice": """%a = load float, ptr %e0
        %sum = fadd float %a, %a
        store float %sum, ptr %e1""",
    "save": "%a = load float, ptr %e0\nstore float %a, ptr %e2",
    "reverse_saved": """%n = load i64, ptr %sizes
        %back = sub i64 %n, %i
        %j = sub i64 %back, 1
        %from = getelementptr float, ptr %p2, i64 %j
        %a = load float, ptr %from
        store float %a, ptr %e1""",
    "reject_negative": """%a = load float, ptr %e0
        %bad = fcmp olt float %a, 0.0
        br i1 %bad, label %fail, label %done
        fail:
        ret i32 2
        unused:""",
    "thread": "%id = call i64 @pthread_self()\n" + record("%id"),
    "scratch": "%at = ptrtoint ptr %scratch to i64\n" + record("%at"),
    "workspace": "%at = ptrtoint ptr %p1 to i64\n" + record("%at"),
    "has_gil": "%has = call i32 @PyGILState_Check()\n%wide = zext i32 %has to i64\n"
    + record("%wide"),
    "size": "%at = getelementptr i64, ptr %sizes, i64 %i\n%n = load i64, ptr %at\n" + record("%n"),
    "interrupt": f"%sent = call i32 @raise(i32 {signal.SIGINT.value})",
}
SOURCE = "declare i64 @pthread_self()\ndeclare i32 @PyGILState_Check()\ndeclare i32 @raise(i32)"
SOURCE += "".join(routine(name, body) for name, body in ROUTINES.items())


@functools.cache
def library() -> jit.Library:
    return jit.load_object(jit.compile_object(SOURCE, host_isa()))


def linked(inputs: list[Slot], steps: list[Any], outputs: list[Any], **rest: Any) -> Any:
    return link(Plan(inputs, steps, outputs, **rest), lambda _: library())


def code(symbols: str, tasks: Size, work: Size = 1, **rest: Any) -> Code:
    """A kernel with a phase for each of the `symbols`."""
    phases = tuple((Routine(symbol, tasks, work),) for symbol in symbols.split())
    return replace(Code(symbols, SOURCE, phases, (tasks,), (), 0, ()), **rest)


def dense(*shape: Size, dtype: torch.dtype = torch.float32) -> TensorType:
    return TensorType(dtype, shape, sizes.dense_strides(shape))


def slots(count: int, *shape: Size) -> list[Slot]:
    return [Slot(dense(*shape)) for _ in range(count)]


def numel(slot: Any) -> Size:
    return sizes.product(slot.type.shape)


def add(a: Any, b: Any, out: Slot, **rest: Any) -> Launch:
    return Launch(code("add", numel(out), numel(out)), (a, b), (out,), **rest)


def twice(a: Any, out: Slot, **rest: Any) -> Launch:
    return Launch(code("twice", numel(out), numel(out)), (a,), (out,), **rest)


def adder(*shape: Size) -> Any:
    x, y, z = slots(3, *shape)
    return linked([x, y], [add(x, y, z)], [z])


def probe(symbol: str, tasks: int, work: int, **rest: Any) -> Callable[[], list[int]]:
    """Runs a kernel whose tasks each record one integer."""
    out = Slot(dense(tasks, dtype=torch.int64))
    runner = linked([], [Launch(code(symbol, tasks, work, **rest), (), (out,))], [out])
    return lambda: runner()[0].tolist()


def quadrupler(size: Size, between: Callable[[], Any] | None = None) -> Any:
    """Keeps an intermediate in the arena, and calls `between` while it is there."""
    x, t, z = slots(3, size)
    calls = [Call(between, (), {}, ())] if between else []
    return linked([x], [twice(x, t), *calls, twice(t, z)], [z])
