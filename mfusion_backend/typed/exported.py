"""A `torch.export` program as a module with a signature."""

from typing import Any

import torch
from torch import fx, nn

from mfusion_backend.torch_internals import backed_hint, pytree
from mfusion_backend.typed.annotations import TYPICAL_SIZE, Derived, OneOf, SignatureBuilder
from mfusion_backend.typed.signature import LARGEST, Signature
from mfusion_backend.typing import DimVar, Tensor


class Exported:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.module: nn.Module = program.module()
        self._program = program
        self._sizes: dict[Any, DimVar] = {}
        self.signature = self._signature()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Node by node, so that each op keeps its source line and its region."""
        inputs: list[Any] = []
        for parameter, value in zip(
            self.signature.parameters, (*args, *kwargs.values()), strict=True
        ):
            inputs += _flatten(parameter.declaration, value)
        interpreter = fx.Interpreter(self.module)
        interpreter.extra_traceback = False
        results = interpreter.run(*inputs, enable_io_processing=False)
        return pytree.tree_unflatten(results, self._program.call_spec.out_spec)

    def _signature(self) -> Signature:
        program = self._program
        examples = {x.name: x.meta["val"] for x in program.graph.find_nodes(op="placeholder")}
        listed = program.graph_signature.input_specs
        given = [x.arg for x in listed if x.kind.name == "USER_INPUT"]
        leaves = [self._annotation(x.name, examples.get(x.name), x) for x in given]
        args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        root = program.module_call_graph[0].signature
        names = (root and root.forward_arg_names) or [f"arg{n}" for n in range(len(args))]
        builder = SignatureBuilder("forward", torch.device("cpu"))
        for name, annotation in zip(names, args, strict=False):
            builder.add(name, "either", annotation)
        for name, annotation in kwargs.items():
            builder.add(name, "keyword", annotation)
        return builder.signature()

    def _annotation(self, name: str, example: Any, argument: Any) -> Any:
        if isinstance(example, torch.Tensor):
            shape = [self._size(x, f"{name}.shape[{n}]") for n, x in enumerate(example.shape)]
            return Tensor(shape, example.dtype, device=example.device)
        if isinstance(example, torch.SymInt):
            size = self._size(example, name)
            return DimVar(size) if isinstance(size, int) else size
        return OneOf((getattr(argument, "value", example),))

    def _size(self, size: Any, label: str) -> int | DimVar:
        """A size is named after the first axis that has it."""
        if isinstance(size, int) or size.node.expr.is_Integer:
            return int(size)
        expr = size.node.expr
        symbol, *others = expr.free_symbols
        offset, product = expr.as_coeff_Add()
        factor, rest = product.as_coeff_Mul()
        if others or rest != symbol or not (factor.is_Integer and factor > 0):
            return DimVar(label)  # the program's own guards tie it to the others
        if symbol not in self._sizes:
            shape_env = size.node.shape_env
            bounds = self._program.range_constraints.get(symbol) or shape_env.var_to_range[symbol]
            least = max(int(bounds.lower), 0) if bounds.lower.is_Integer else 0
            most = int(bounds.upper) if bounds.upper.is_Integer else LARGEST
            typical = min(max(_hint(shape_env, symbol), least), most)
            name = label if expr == symbol else str(symbol)
            self._sizes[symbol] = DimVar(name, least, most, typical)
        known = self._sizes[symbol]
        return Derived(known.name, known.min, known.max, known.typical, int(factor), int(offset))


def _hint(shape_env: Any, symbol: Any) -> int:
    try:
        return backed_hint(shape_env, symbol)
    except KeyError:  # a program that was saved and loaded may have lost it
        return TYPICAL_SIZE


def _flatten(declaration: Any, value: Any) -> list[Any]:
    if declaration.kind not in ("sequence", "mapping"):
        return [value]
    keys = declaration.objects if declaration.kind == "mapping" else range(len(value))
    return [
        x
        for key, item in zip(keys, declaration.items, strict=True)
        for x in _flatten(item, value[key])
    ]
