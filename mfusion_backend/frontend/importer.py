"""Turns a functional ATen graph into IR."""

import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from mfusion_backend.composed import copy_into
from mfusion_backend.errors import SET_ASIDE, InvalidIR, blaming
from mfusion_backend.frontend import calls, regions
from mfusion_backend.frontend.array import Array, Number
from mfusion_backend.frontend.draws import is_item_of_saved_draw
from mfusion_backend.frontend.forms import Forms, example_of, source_of
from mfusion_backend.frontend.layouts import corrected_types
from mfusion_backend.frontend.lowerings import Site, Unsupported, find_lowering
from mfusion_backend.frontend.origins import op_name
from mfusion_backend.frontend.symbols import Symbols, UnknownSize
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import (
    Graph,
    ObjectType,
    Op,
    Operand,
    SizeType,
    TensorType,
    Value,
)
from mfusion_backend.ir.host import HostValues
from mfusion_backend.torch_internals import HigherOrderOperator

aten = torch.ops.aten
_DROPPED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range_for_size")
_STRIDED_VIEWS = (aten.as_strided.default, aten._reshape_alias.default)

Declines = Callable[[Sequence[Op]], str | None]


def import_graph(
    module: fx.GraphModule,
    device_type: str = "cpu",
    *,
    declines: Declines | None = None,
    regions_only: bool = False,
    numerics: str | None = None,
    rounds_as: str | None = None,
    left_out: Collection[fx.Node] = (),
) -> Graph:
    """One input for each placeholder and one output for each of `module`'s.

    The nodes in `left_out` are library calls.

    Kernels will run on `device_type`; ops on tensors elsewhere, host scalars aside, become fallback
    calls. So does a node for which `declines` gives a reason. It sees the ops that the node needs
    on the device, and a `materialize` of each result, all with typical shapes. With
    `regions_only`, ops outside regions are library calls. `numerics="npu"` keeps fp64 out of a
    graph on CPU tensors, as on a device. Ops round as eager does on the device type `rounds_as`,
    by default the tensors' own.
    """
    return _Importer(
        module, Symbols(device_type, numerics, rounds_as), declines, regions_only, left_out
    ).run()


def import_values(module: fx.GraphModule, device_type: str) -> dict[fx.Node, Value]:
    """What each node that gives a tensor computes, with nothing declined."""
    importer = _Importer(module, Symbols(device_type), None, False, ())
    importer.run()
    return {node: x.value for node, x in importer.operands.items() if type(x) is Array}


def _takes_token(node: fx.Node) -> bool:
    return op_name(node.target) == "with_effects"


class _Importer(Forms):
    def __init__(
        self,
        module: fx.GraphModule,
        symbols: Symbols,
        declines: Declines | None,
        regions_only: bool,
        left_out: Collection[fx.Node],
    ) -> None:
        super().__init__(symbols)
        self.module = module
        self.declines = declines
        self.regions_only = regions_only
        self.left_out = left_out
        self.host = HostValues()
        self.inputs: list[Value] = []
        self.mutations: list[fx.Node] = []
        self.copied_by_call: dict[fx.Node, str | None] = {}  # mutations, with the call's reason

    def run(self) -> Graph:
        *nodes, output = self.module.graph.nodes
        barriers = {source_of(node) for node in nodes if regions.is_barrier(node)}
        for node in nodes:
            with self._block(node), blaming([self.builder.origin]):
                self._import(node)
                if node in barriers:
                    self._store_barrier(node)
        returned = output.args[0] if isinstance(output.args[0], list | tuple) else output.args
        outputs = [self._output(x) if isinstance(x, fx.Node) else x for x in returned]
        updates = self._updates()
        ops = [op for block, _ in self.blocks.values() for op in block]
        return Graph(self.inputs, ops + updates, outputs, self.symbols.hints)

    def _import(self, node: fx.Node) -> None:
        target = node.target
        self.types[node] = self._type_of(node)
        if node.op == "placeholder":
            self._import_input(node)
        elif node.op == "get_attr":
            self._import_attribute(node)
        elif target is operator.getitem and isinstance(self.types[source_of(node)], list):
            self._import_item(node)
        elif target is aten.copy_.default and source_of(node).op == "placeholder":
            self._import_mutation(node)
        elif calls.OWN_KERNEL in node.meta:
            self._call(node, None)
        elif op_name(target) not in _DROPPED and not self._import_size(node):
            self._import_op(node)

    def _type_of(self, node: fx.Node) -> Any:
        """The tokens that order side effects are traced as tensors, but may be None at run time."""
        example = example_of(node)
        if isinstance(example, list | tuple):
            types = [self.symbols.type_of(item) for item in example]
            return (
                [ObjectType(), *types[1:]] if _takes_token(node) else corrected_types(node, types)
            )
        if node.op == "placeholder" and any(
            _takes_token(x) and x.args[0] is node for x in node.users
        ):
            return ObjectType()
        return self.symbols.type_of(example)

    def _import_input(self, node: fx.Node) -> None:
        example = example_of(node)
        if isinstance(example, torch.SymInt) or type(example) is int:
            with suppress(UnknownSize):
                self.operands[node] = self.stored[node] = self.symbols.size(example)
                self.inputs.append(Value(SizeType(self.stored[node])))
                return
        self.inputs.append(Value(self.types[node]))
        self._bind(node, self.inputs[-1])

    def _import_attribute(self, node: fx.Node) -> None:
        attribute = operator.attrgetter(str(node.target))(self.module)
        self.types[node] = self.symbols.type_of(attribute)
        if isinstance(self.types[node], TensorType):
            on_host = self.types[node].on_host
            self._bind(node, self.builder("constant", data=attribute, on_host=on_host))
        else:
            self.stored[node] = attribute

    def _import_item(self, node: fx.Node) -> None:
        source, position = source_of(node), node.args[1]
        self.types[node] = self.types[source][position]
        if source in self.stored:
            self._bind(node, self.stored[source][position])
            return
        self.operands[node] = self.operands[source][position]
        if self.operands[node] is None:
            self.stored[node] = None
        if source in self.roots:
            self.roots[node] = self.roots[source]
        self.blocks[node] = self.builder.ops, self.blocks[source][1]

    def _import_mutation(self, node: fx.Node) -> None:
        """Updates run last, so that no op can read an input's old value after its update."""
        self.mutations.append(node)
        new, type = node.args[1], self.types[node]
        reason: str | None = "kernels cannot read its operand"
        if isinstance(type, TensorType) and isinstance(new, fx.Node) and new in self.operands:
            result = self.operands[new].to(type.dtype).expand(type.shape)
            reason = self._refusal(node, result)
            root = self.roots.get(new, new)
            is_left_out = self.regions_only and root in self.stored and root.op != "placeholder"
            if reason is None and not is_left_out:
                self.operands[node] = result
                return
            self.builder.ops.clear()
        self.stored[node] = self._store(new)
        self.copied_by_call[node] = reason

    def _import_size(self, node: fx.Node) -> bool:
        example = example_of(node)
        if not isinstance(example, torch.SymInt) and type(example) is not int:
            return False
        # A size read from data must be computed even if an assert fixes it: the assert needs it.
        is_query = op_name(node.target).startswith("aten.sym_")
        if not is_query and any(
            x not in self.operands or isinstance(example_of(x), torch.Tensor)
            for x in node.all_input_nodes
        ):
            return False
        with suppress(UnknownSize):
            self.operands[node] = self.stored[node] = self.symbols.size(example)
        return node in self.stored

    def _import_op(self, node: fx.Node) -> None:
        try:
            lowered = self._lower(node)
        except (Unsupported, InvalidIR) as error:
            reason: str | None = str(error)
        else:
            reason = self._refusal(node, lowered)
            is_left_out = self._is_left_out(node, lowered)
            if reason is None and not is_left_out:
                self.operands[node] = lowered
                return
            if reason is None and not calls.gives_fresh_tensors(node.target):
                reason = "its result has no memory of its own"
        self.builder.ops.clear()
        self.roots.pop(node, None)
        node.meta[calls.WHY_CALLED] = reason
        is_intended = calls.is_library_call(node.target) or is_item_of_saved_draw(node)
        self._call(node, None if is_intended else reason)

    def _is_left_out(self, node: fx.Node, lowered: Any) -> bool:
        """Views and numbers need no kernel of their own, and regions may read them."""
        if node in self.left_out:
            return True
        if not self.regions_only or self.builder.origin.region is not None:
            return False
        return not (calls.is_view(node.target) or isinstance(lowered, Number))

    def _refusal(self, node: fx.Node, lowered: Any) -> str | None:
        """Why no kernel can run the ops of the current block, which give `lowered`."""
        if SET_ASIDE in node.meta:
            return str(node.meta[SET_ASIDE])
        on_device = [op for op in self.builder.ops if not self.host.add(op)]
        types = self.types[node]
        pairs = zip(lowered, types, strict=True) if isinstance(types, list) else [(lowered, types)]
        results = [(x.value, type) for x, type in pairs if x and isinstance(type, TensorType)]
        if any(type.on_host and x not in self.host for x, type in results):
            ops = [self._at_typical_sizes(op) for op in on_device if op.name != "call"]
            return (self.declines and self.declines(ops)) or "it copies from the device to the host"
        if node in self.roots:  # a view loads nothing; its readers may be declined
            on_host = self._is_on_host(self.roots[node])
            is_moved = any(type.on_host != on_host for _, type in results)
            return "it shares memory between the device and the host" if is_moved else None
        if self.declines is None:
            return None
        stores = [self._trial_store(x, type) for x, type in results if not type.on_host]
        ops = [*(op for op in on_device if op.name != "call"), *stores]
        return self.declines([self._at_typical_sizes(op) for op in ops])

    def _at_typical_sizes(self, op: Op) -> Op:
        hints = self.symbols.hints
        if not hints:
            return op

        def typical(x: Value) -> TensorType:
            return TensorType(x.dtype, tuple(sizes.evaluate(n, hints) for n in x.shape))

        operands = [Value(typical(x), x.op) for x in op.operands]
        return Op(op.name, operands, op.attrs, [typical(x) for x in op.results], op.origin)

    def _trial_store(self, value: Value, type: TensorType) -> Op:
        return Op("materialize", [value], {"strides": type.strides}, [type], self.builder.origin)

    def _lower(self, node: fx.Node) -> Any:
        target, example, types = node.target, example_of(node), self.types[node]
        if SET_ASIDE in node.meta:
            raise Unsupported(node.meta[SET_ASIDE])
        if isinstance(target, HigherOrderOperator):
            raise Unsupported("it is a higher-order op")
        lowering = find_lowering(target)
        for operand in node.all_input_nodes:
            if operand not in self.operands:
                raise Unsupported(f"it takes {self.symbols.obstacle(example_of(operand))}")
        if lowering is None and target not in _STRIDED_VIEWS:
            raise Unsupported("it has no lowering")
        several = isinstance(types, list)
        results = list(zip(types, example, strict=True)) if several else [(types, example)]
        for type, item in results:
            is_number = isinstance(item, torch.SymFloat | torch.SymBool | float)
            if isinstance(type, ObjectType) and item is not None and not is_number:
                raise Unsupported(f"it gives {self.symbols.obstacle(item)}")
        if calls.is_view(node.target):
            self._note_view(node)
        if lowering is None:
            offset = node.args[3] if len(node.args) > 3 else node.kwargs.get("storage_offset")
            # Dynamo does not guard where an input starts in its storage.
            if offset is not None and self.roots[node].op == "placeholder":
                raise Unsupported("its offset counts from the start of an input's storage")
            return Array(self.builder, self._store(node))
        args = fx.node.map_arg(node.args, self.operands.__getitem__)
        kwargs = fx.node.map_arg(node.kwargs, self.operands.__getitem__) if node.kwargs else {}
        host_scalars = [self.operands[x] for x in node.all_input_nodes if self._is_on_host(x)]
        site = Site(self.builder, node, [type for type, _ in results], self.symbols, host_scalars)
        lowered = lowering(site, *args, **kwargs)
        if several:
            return [self._conform(x, type) for x, type in zip(lowered, types, strict=True)]
        return self._conform(lowered, types)

    def _is_on_host(self, node: fx.Node) -> bool:
        type = self.types[node]
        return isinstance(type, TensorType) and type.on_host

    def _note_view(self, node: fx.Node) -> None:
        source, type = source_of(node), self.types[node]
        if isinstance(type, list) or type.dtype == self.types[source].dtype:
            self.roots[node] = self.roots.get(source, source)

    @staticmethod
    def _conform(result: Array | None, type: TensorType | ObjectType) -> Array | None:
        """Rounds and broadcasts a lowering's result to the type that eager gives it."""
        if result is None or isinstance(type, ObjectType):
            return result if isinstance(result, Number) else None
        if isinstance(result, Number):
            result = Array(result.builder, result.value)
        return result.narrow(type.dtype).expand(type.shape)

    def _store_barrier(self, node: fx.Node) -> None:
        root = self.roots.get(node, node)
        if not isinstance(self.operands.get(node), Array) or root in self.stored:
            return
        value = self.operands[node].value
        if root is node:
            self._bind(node, self._materialize(node, value, barrier=True))
        else:  # a view's own strides may leave gaps or overlap
            strides = sizes.dense_strides(value.shape)
            self.operands[node] = self.operands[node].emit(
                "materialize", strides=strides, barrier=True, on_host=self.types[node].on_host
            )

    def _output(self, node: fx.Node) -> Any:
        root = self.roots.get(node, node)
        if root in self.mutations:
            base = self.stored[source_of(root)]
        elif root.op == "get_attr" and root in self.operands:
            with self._block(node):
                base = self._copy_of_constant(root)
        else:
            return self._store(node)
        with self._block(node):
            return base if root is node else self._view(node, base)

    def _copy_of_constant(self, node: fx.Node) -> Value:
        value, type = self.stored[node], self.types[node]
        store = self._trial_store(value, type)
        reason = self.declines([store]) if self.declines and not type.on_host else None
        if reason is None and not self.regions_only:
            return self._materialize(node, value)
        attrs = {"target": aten.clone.default, "args": (Operand(0),), "types": (type,)}
        return self.builder("call", value, **attrs, kwargs={}, reason=reason)

    def _updates(self) -> list[Op]:
        targets = {source_of(node) for node in self.mutations}
        updates = Builder()
        for node in self.mutations:
            new: Any = node.args[1]
            target, updates.origin = self.stored[source_of(node)], self.blocks[node][1]
            if node in self.copied_by_call:
                reason = self.copied_by_call[node]
                with self._block(node):
                    copy = None if reason else copy_into
                    self._emit_call(node, (ObjectType(),), False, reason, copy)
                    updates.ops.append(self.builder.ops.pop())
                continue
            root = self.roots.get(new, new)
            is_as_is = self.operands[node] is self.operands[new]
            if is_as_is and root in self.stored and root not in targets:
                source = self._store(new)
            else:
                with self._block(new if is_as_is and new.op != "placeholder" else node):
                    source = self._materialize(source_of(node), self.operands[node].value)
            updates.op("update", target, source)
        return updates.ops
