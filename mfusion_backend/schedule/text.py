"""Prints a tile program for people to read."""

from mfusion_backend.schedule.kernel import Kernel, Reduction, Section, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node


def print_kernel(kernel: Kernel) -> str:
    return _Printer(kernel).text


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self._names: dict[Axis | Buffer | Node, str] = {}
        self._counts: dict[str, int] = {}
        self._lines: list[str] = []
        for buffer in (*kernel.inputs, *kernel.outputs, *kernel.workspaces):
            self._declare(buffer, "")
        for number, phase in enumerate(kernel.phases):
            if number:
                self._lines.append("barrier")
            for section in phase:
                self._section(section)
        self.text = "\n".join(self._lines) + "\n"

    def _name(self, item: Axis | Buffer | Node) -> str:
        if isinstance(item, Node) and item.op == "const":
            return repr(item.attr)
        if item not in self._names:
            prefix = (
                item.space if isinstance(item, Buffer) else "i" if isinstance(item, Axis) else "v"
            )
            self._counts[prefix] = self._counts.get(prefix, -1) + 1
            self._names[item] = f"{prefix}{self._counts[prefix]}"
        return self._names[item]

    def _declare(self, buffer: Buffer, indent: str) -> None:
        dtype = str(buffer.dtype).removeprefix("torch.")
        self._lines.append(f"{indent}{self._name(buffer)}: {dtype}[{buffer.size}]")

    def _index(self, index: Index) -> str:
        terms = [
            self._name(atom) if step == 1 else f"{_factor(step)}*{self._name(atom)}"
            for atom, step in index.terms
        ]
        return " + ".join([*terms, str(index.offset)] if index.offset != 0 or not terms else terms)

    def _section(self, section: Section) -> None:
        tiles = (f"{self._name(a)} < {a.extent} by {tile}" for a, tile in section.tiles.items())
        self._lines.append(f"tiles ({', '.join(tiles)}):")
        if section.enabled != 1:
            self._lines.append(f"  if {section.enabled}")
        if inner := [(a, block) for a, block in section.blocks.items() if a not in section.tiles]:
            self._lines.append(
                "  " + ", ".join(f"{self._name(a)} by {block}" for a, block in inner)
            )
        if outer := section.outer_split:
            parts = f"{self._name(outer.part)} < {outer.part.extent}"
            self._lines.append(f"  interleave {self._name(outer.axis)} among {parts}")
        if split := section.split:
            parts = f"{self._name(split.part)} < {split.part.extent}"
            self._lines.append(f"  split {self._name(split.axis)} into {parts}")
            if split.reach:
                last = Index.of(split.reach[0]).shifted(split.reach[1])
                self._lines[-1] += f", up to {self._index(last)}"
        for buffer in reversed(section.buffers):
            if buffer.space == "tile":
                self._declare(buffer, "  ")
        for stage in split.setup if split else ():
            self._stage(stage, section, "once")
        for stage in section.stages:
            if dot := stage.dot:
                rows, columns = (", ".join(map(self._name, x)) for x in (dot.rows, dot.columns))
                source = "packed" if dot.pack_rows else "in place"
                depth = f"{self._name(dot.depth[0])} by {dot.block}"
                self._lines.append(f"  dot: rows ({rows}) {source}, columns ({columns}), {depth}")
                for packing in (*dot.pack_columns, *dot.pack_rows):
                    self._stage(packing, section, "pack ")
            self._stage(stage, section, "finally " * stage.is_final)

    def _stage(self, stage: Stage, section: Section, when: str) -> None:
        if spread := stage.spread:
            inner = ", ".join(map(self._name, spread.inner))
            self._lines.append(f"  vectors span {spread.rows} of ({inner})")
        keyword = (
            "once" if when == "once" else when + ("transpose" if stage.is_transpose else "for")
        )
        loops = (
            self._name(a) + ("" if a in section.tiles else f" < {a.extent}") for a in stage.axes
        )
        self._lines.append(f"  {keyword} ({', '.join(loops)}):")
        for node in stage.nodes:
            if node.op != "const":
                expression = self._expression(node)
                self._lines.append(f"    {self._name(node)} = {expression}")
        for buffer, index in stage.fetches:
            self._lines.append(f"    fetch {self._name(buffer)}[{self._index(index)}]")
        for statement in stage.statements:
            place = f"{self._name(statement.buffer)}[{self._index(statement.index)}]"
            value = self._name(statement.value)
            if isinstance(statement, Reduction):
                axes = ", ".join(self._name(a) for a in stage.axes if a in stage.sequential)
                value = f"{statement.combine} of {value} over ({axes})"
            combines = (
                statement.accumulates if isinstance(statement, Reduction) else statement.combine
            )
            self._lines.append(f"    {place} {statement.combine if combines else ''}= {value}")

    def _expression(self, node: Node) -> str:
        args = [self._name(arg) for arg in node.args]
        match node.op:
            case "load":
                return " if ".join([f"{self._name(node.attr)}[{self._index(node.address)}]", *args])
            case "position":
                return self._index(node.address)
            case "negative":
                return f"{self._index(node.address)} < 0"
            case "quotient":
                return f"({self._index(node.address)}) // {_factor(node.attr)}"
            case "checked":
                args.insert(1, str(node.attr[0]))
            case "running":
                args.insert(0, node.attr[0])
            case "cast" | "bitcast":
                args.append(str(node.dtype).removeprefix("torch."))
        return f"{node.op}({', '.join(args)})"


def _factor(size: object) -> str:
    return f"({size})" if " " in str(size) else str(size)
