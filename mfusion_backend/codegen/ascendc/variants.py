"""A section's C++: a device function for each variant, and its part of the tiling function."""

from collections.abc import Sequence

from mfusion_backend.codegen.ascendc.batches import in_batches
from mfusion_backend.codegen.ascendc.caches import reloaded
from mfusion_backend.codegen.ascendc.parameters import TYPES, Parameters, stored_type
from mfusion_backend.codegen.ascendc.printer import Printer, indented, needed
from mfusion_backend.codegen.ascendc.sections import Axes, Form, SectionWriter
from mfusion_backend.ir import sizes
from mfusion_backend.schedule.kernel import Section
from mfusion_backend.schedule.nodes import Axis, Buffer

_BURST = 64  # elements that a copy should take from each row
_ALIGNED = 32  # elements; a block of any dtype then starts on a 32-byte boundary
_COMBINED = 16  # rows that a sum adds as a tree, before the total is rounded once more


class Variant:
    def __init__(self, name: str, key: str, writer: SectionWriter, parameters: Parameters) -> None:
        self.key = key
        self.name = name
        self.writer = writer
        self._parameters = parameters
        self._printer = Printer(in_batches(writer.program.root))
        self.places = sum(len(group) for _, group in self._printer.regions)
        self.tensors = [x for x in parameters.tensors if x in writer.elements.used]
        self.in_workspace = [x for x in writer.elements.used if x not in self.tensors]

    @property
    def addresses(self) -> list[str]:
        names = [f"{self._parameters.name_of(buffer)}Address" for buffer in self.tensors]
        return names + ["workspace"] * bool(self.in_workspace)

    def device_function(self, tiles: str) -> list[str]:
        parameters = self._parameters
        lines = [f"const auto& tiles = t.{tiles};"]
        for buffer in (*self.tensors, *self.in_workspace):
            name, type = parameters.name_of(buffer), TYPES[stored_type(buffer.dtype)][0]
            address = f"{name}Address" if buffer in self.tensors else f"workspace + t.{name}Offset"
            if buffer in self.writer.private:
                address += f" + GetBlockIdx() * t.{name}Bytes"
            lines.append(f"const auto {name} = InMemory<{type}>({address});")
        arguments = ", ".join([*(f"GM_ADDR {name}" for name in self.addresses), "const Tiling& t"])
        body = indented([*lines, *self._printer.lines])
        return [f"__aicore__ inline void {self.name}({arguments}) {{", *body, "}"]

    def place_function(self) -> list[str]:
        lines = []
        for region, places in self._printer.regions:
            lines += [f"arena.{place.reservation};  // {place.name}" for place in places]
            lines.append(f"arena.Close(arena.{region});")
        dims = self.writer.program.dims
        lengths = {name: x for dim in dims for name, x in dim.declarations(dim.length).items()}
        body = indented(needed("int64_t", lengths, lines))
        return [f"static void Place{self.name}(const Sizes& tiles, Arena& arena) {{", *body, "}"]


class SectionCode:
    def __init__(
        self, number: int, section: Section, parameters: Parameters, handed: Sequence[Buffer] = ()
    ) -> None:
        self.name = f"section{number}"
        self._section = section
        self._parameters = parameters
        self._axes = axes = Axes(section, parameters)
        # By tiling key, as in support/tiles.h. Of two that are the same, the later one stays.
        cached = reloaded(section, [axis for axis in axes.rows if axis not in axes.kept])
        forms = {
            "Resident": Form(tuple(axes.rows)),
            "Caching": Form(tuple(axes.kept), tuple(cached)),
            "Keeping": Form(tuple(axes.kept)),
            "InPasses": Form(()),
        }
        keys = {form: key for key, form in forms.items()}
        self.variants = [
            Variant(
                f"Section{number}{key * (len(keys) > 1)}",
                key,
                SectionWriter(section, axes, form, parameters, handed),
                parameters,
            )
            for form, key in keys.items()
        ]

    @property
    def spills(self) -> list[Buffer]:
        return list(dict.fromkeys(x for variant in self.variants for x in variant.writer.spills))

    def declaration(self) -> str:
        places = max(variant.places for variant in self.variants)
        return f"Tiles<{len(self._axes.all)}, {places}> {self.name};"

    def dispatch(self) -> list[str]:
        calls = [f"{v.name}({', '.join([*v.addresses, 't'])});" for v in self.variants]
        if len(calls) > 1:
            cases = (
                f"  case k{v.key}: {call} break;"
                for v, call in zip(self.variants, calls, strict=True)
            )
            calls = [f"switch (t.{self.name}.share.key) {{", *cases, "  default: break;", "}"]
        share = f"t.{self.name}.share"
        return [f"if (CoreOf({share}) < {share}.cores) {{", *indented(calls), "}"]

    def _rule(self, axis: Axis) -> str:
        axes, writer = self._axes, self.variants[-1].writer
        roles = {"kOuter": axes.outer, "kKept": axes.kept, "kRow": axes.rows, "kLooped": axes.all}
        role = next(role for role, members in roles.items() if axis in members)
        is_last = axis is next((a for a in reversed(axes.order) if a in writer.dims), None)
        is_dense = is_last or writer.dims.get(axis, axis) in writer.elements.transfers.dense
        is_combined = any(axis in stage.sequential for stage in self._section.stages)
        wanted = (
            0 if axis in axes.single else _BURST if is_dense else _COMBINED if is_combined else 1
        )
        return f"{{{axes.all.index(axis)}, {role}, {wanted}, {_ALIGNED if is_dense else 1}}}"

    def _extent(self, axis: Axis) -> str:
        return self._parameters.argument(axis.extent)

    def tiling(self, blocks: str) -> list[str]:
        """Statements that solve the section, and add its cores to `blocks`."""
        axes, parameters, tiles = self._axes, self._parameters, f"t.{self.name}"
        lines = []
        for position, axis in enumerate(axes.all):
            extent = self._extent(axis)
            if axes.split and axis is axes.split.axis:
                parts = f"{tiles}.extent[{axes.all.index(axes.split.part)}]"
                extent = f"PartOf({extent}, {parts})"
            lines.append(f"{tiles}.extent[{position}] = {extent};")
        inner = max(
            ([a for a in stage.axes if a not in axes.outer] for stage in self._section.stages),
            key=lambda nest: parameters.hint(sizes.product(a.extent for a in nest)),
        )
        work = " * ".join(f"{tiles}.extent[{axes.all.index(a)}]" for a in inner) or "1"
        growing = [*reversed(axes.order), *(a for a in axes.all if a not in axes.order)]
        lines += [
            f"const Axis axes[] = {{{', '.join(map(self._rule, growing)) or '{}'}}};",
            f"Solver solver({tiles}, axes, {len(growing)}, {work}, cores);",
        ]
        attempts = (f"!solver.Solve(Place{v.name}, k{v.key})" for v in self.variants)
        lines.append(f"if ({' && '.join(attempts)}) return false;")
        lines.append(f"solver.Assign({blocks}, nextCore);")
        for buffer in self.spills:
            name = parameters.name_of(buffer)
            size = parameters.argument(sizes.mul(buffer.size, buffer.dtype.itemsize))
            lines.append(f"t.{name}Bytes = Padded({size}, 512);")
            copies = " * cores" * any(buffer in v.writer.private for v in self.variants)
            is_always = buffer in self.variants[0].writer.spills
            guard = "" if is_always else f"if ({tiles}.share.key == kInPasses) "
            lines.append(f"{guard}t.{name}Offset = Reserve(t.head, t.{name}Bytes{copies});")
        return ["{", *indented(lines), "}"]
