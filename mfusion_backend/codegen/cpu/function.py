"""Writes the text of one LLVM function. Text is many times quicker to build than `llvmlite.ir`."""

from collections.abc import Iterator
from contextlib import contextmanager


class Function:
    def __init__(self, header: str, declarations: dict[str, str]) -> None:
        """`declarations` collects the module's external functions and globals, by name."""
        self._header = header
        self._declarations = declarations
        self._entry: list[str] = []
        self._entry_values: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0
        self.block = "start"  # the label of the block being written

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        name = self.fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, callee: str, *args: tuple[str, str]) -> str:
        """Declares and calls an intrinsic or a C function; each argument is (type, value)."""
        self._declarations[callee] = f"declare {result} @{callee}({', '.join(t for t, _ in args)})"
        instruction = f"call {result} @{callee}({', '.join(f'{t} {v}' for t, v in args)})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.value(instruction)

    def variable(self, type: str) -> str:
        """A stack slot. LLVM turns those that are only loaded and stored whole into registers."""
        name = self.fresh("%slot")
        self._entry.append(f"  {name} = alloca {type}")
        return name

    def on_entry(self, instruction: str) -> str:
        """A value computed once, before everything else."""
        if instruction not in self._entry_values:
            self._entry_values[instruction] = name = self.fresh("%e")
            self._entry.append(f"  {name} = {instruction}")
        return self._entry_values[instruction]

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def when(self, condition: str, *, rarely: bool = False) -> Iterator[None]:
        """Runs the body if the `i1` value `condition` holds."""
        then, after = self.fresh("then"), self.fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.do(f"br i1 {condition}, label %{then}, label %{after}{weights}")
        self.begin(then)
        yield
        self.do(f"br label %{after}")
        self.begin(after)

    @contextmanager
    def loop(self, start: str | int, end: str | int, step: str | int = 1) -> Iterator[str]:
        """Runs the body for each `i64` in `range(start, end, step)`; `step` is positive."""
        body, after = self.fresh("loop"), self.fresh("after")
        counter, following = self.fresh("%i"), self.fresh("%next")
        self.do(
            f"br i1 {self.value(f'icmp slt i64 {start}, {end}')}, label %{body}, label %{after}"
        )
        before = self.block
        self.begin(body)
        phi = len(self._lines)
        self._lines.append("")
        yield counter
        self.do(f"{following} = add nsw i64 {counter}, {step}")
        again = self.value(f"icmp slt i64 {following}, {end}")
        self.do(f"br i1 {again}, label %{body}, label %{after}")
        self._lines[phi] = (
            f"  {counter} = phi i64 [{start}, %{before}], [{following}, %{self.block}]"
        )
        self.begin(after)

    def text(self) -> str:
        return "\n".join([f"{self._header} {{", "start:", *self._entry, *self._lines, "}"])
