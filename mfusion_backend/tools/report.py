"""What `explain` returns."""

import html
import os
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mfusion_backend.ir.graph import Location
from mfusion_backend.plugins.base import Outcome
from mfusion_backend.runtime.triton.offline import Verdict
from mfusion_backend.tools.figures import in_bytes, in_seconds

StepKind = Literal["kernel", "host kernel", "library call", "fallback"]


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    ops: list[str]  # ATen names, in the program's order
    source: str = field(repr=False)
    region: str | None
    bytes_moved: int
    kind: str
    balance: float  # the busiest core's work over an equal share
    tile_program: str = field(repr=False)
    patterns: list[str] = field(default_factory=list)  # their names, in the program's order
    # For Triton. The first three are as `triton.compile` takes them.
    signature: dict[str, str] | None = None
    constants: dict[str, int] | None = None
    options: dict[str, Any] | None = None
    grid: int | None = None
    verdict: Verdict | None = None  # of the vendor's compiler, if it was asked
    key: str | None = None  # for Ascend C: kernels with equal keys share a binary
    seconds: float | None = None  # with `time_kernels`; it covers the kernel's later launches too


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    location: str


@dataclass(frozen=True)
class GraphBreak:
    reason: str  # in Dynamo's words
    location: str = "an unknown line"


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel or a call."""

    number: int  # its position in `Report.steps`
    graph: int = field(repr=False)  # graph breaks give a function several
    kind: StepKind
    name: str
    ops: list[str] = field(repr=False)
    lines: list[Location] = field(repr=False)  # the user's
    region: str | None = field(repr=False)
    inputs: list[str] = field(repr=False)  # their types
    outputs: list[str] = field(repr=False)
    least_bytes: int = field(repr=False)  # if it reads and writes each tensor once
    kernels: list[KernelReport] = field(repr=False)  # its launches

    @property
    def seconds(self) -> float | None:
        return self.kernels[0].seconds if self.kernels else None


@dataclass(frozen=True)
class Unfused:
    """Two steps, of which one reads what the other writes."""

    producer: Step
    consumer: Step
    cause: str  # one of `reasons.Cause`
    reason: str


@dataclass
class Report:
    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    plugins: list[Outcome] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    unfused: list[Unfused] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    launches: int = 0  # a call counts as one, as it does in `eager_launches`
    eager_launches: int = 0
    eager_bytes: int = 0
    is_checked: bool = False  # by `check_accuracy`
    backward: "Report | None" = None
    name: str = ""  # of the function

    @property
    def least_bytes(self) -> int:
        """Counted as `eager_bytes` is."""
        return sum(step.least_bytes for step in self.steps)

    @property
    def seconds(self) -> float | None:
        """Of all kernels, if they were timed."""
        times = [kernel.seconds for kernel in self.kernels if kernel.seconds is not None]
        return sum(times) if times else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no other file and no network."""
        from mfusion_backend.tools import page

        page.save(self, Path(path))

    def _repr_html_(self) -> str:
        """In a sandboxed frame, the page and the notebook cannot touch one another."""
        from mfusion_backend.tools import page

        return (
            '<iframe title="mfusion report" sandbox="allow-scripts" '
            'style="width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px" '
            f'srcdoc="{html.escape(page.render(self))}"></iframe>'
        )

    def __repr__(self) -> str:
        moved = sum(kernel.bytes_moved for kernel in self.kernels)
        timed = "" if self.seconds is None else f", in {in_seconds(self.seconds)}"
        lines = [f"Kernel launches: {len(self.kernels)}, moving {in_bytes(moved)}{timed}"]
        lines += _table(self.kernels)
        lines.append(f"Library calls: {len(self.library_calls)}")
        lines += _counted(self.library_calls)
        lines.append(f"Fallbacks: {len(self.fallbacks)}")
        lines += _counted(f"{x.op} at {x.location}: {x.reason}" for x in self.fallbacks)
        if self.plugins:
            lines += ["Plugins:", *_counted(map(str, self.plugins))]
        if self.graph_breaks:
            lines.append(f"Graph breaks, which nothing fuses across: {len(self.graph_breaks)}")
            lines += _counted(f"at {x.location}: {x.reason}" for x in self.graph_breaks)
        if self.unfused:
            lines.append(f"Neighbours that did not fuse: {len(self.unfused)}")
            lines += _by_reason(self.unfused)
        if self.steps:
            lines.append(
                f"Against eager: {self.launches} launches for {self.eager_launches}, "
                f"and {in_bytes(self.least_bytes)} of tensors for {in_bytes(self.eager_bytes)}"
            )
        if self.is_checked:
            lines.append("Accuracy: no kernel differs from the reference")
        if self.backward is not None:
            lines += ["Backward:", textwrap.indent(repr(self.backward), "  ")]
        return "\n".join(lines)


def _counted(lines: Iterable[str]) -> list[str]:
    return [f"  {count:>3} x {line}" for line, count in Counter(lines).items()]


def _by_reason(unfused: list[Unfused]) -> list[str]:
    pairs = defaultdict(list)
    for x in unfused:
        pairs[x.reason].append(f"{x.producer.name} -> {x.consumer.name}")
    return [line for reason, own in pairs.items() for line in (*_counted(own), f"{'':10}{reason}")]


def _table(kernels: list[KernelReport]) -> list[str]:
    """A row for equal kernels, with the time of one."""
    rows = defaultdict(list)
    for kernel in kernels:
        rows[_describe(kernel)].append(kernel.seconds)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_timed, lines = any(kernel.seconds is not None for kernel in kernels), []
    for (name, size, kind, ops), times in rows.items():
        known = [seconds for seconds in times if seconds is not None]
        time = f"{in_seconds(statistics.mean(known)) if known else '':>9}  " if is_timed else ""
        lines.append(
            f"  {len(times):>3} x {name:<{widths[0]}}  {size:>{widths[1]}}  {time}"
            f"{kind:<{widths[2]}}  {ops}"
        )
    return lines


def _describe(kernel: KernelReport) -> tuple[str, str, str, str]:
    ops = ", ".join(dict.fromkeys(op.removeprefix("aten.") for op in kernel.ops))
    region = "" if kernel.region is None else f"region {kernel.region!r}: "
    patterns = f" ({', '.join(dict.fromkeys(kernel.patterns))})" if kernel.patterns else ""
    return (
        kernel.name,
        in_bytes(kernel.bytes_moved),
        kernel.kind,
        region + ops + patterns + _judged(kernel.verdict),
    )


def _judged(verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    if not verdict.accepted:
        return f" [rejected: {verdict.error.splitlines()[0]}]"
    scalar = ", scalar loops" if verdict.scalar_loops else ""
    return f" [accepted, UB {in_bytes(verdict.ub_bytes or 0)}{scalar}]"
