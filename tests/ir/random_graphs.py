"""Random well-typed graphs, dense in the shapes and numbers that the passes have rules for."""

import math
from random import Random

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.graph import (
    Coordinate,
    Failure,
    Graph,
    Operand,
    Origin,
    Region,
    TensorType,
    Value,
)
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import COMBINERS

DTYPES = [torch.float32] * 4 + [torch.int64] * 2
DTYPES += [torch.bool, torch.bfloat16, torch.int8, torch.uint16, torch.uint64]
FLOATS = [0.0, -0.0, 1.0, 1.0, -1.0, 2.0, 0.25, 3.0, 1.1, math.inf, math.nan]
# Left out: ops whose last bit, or sign of zero, PyTorch varies with the length of the tensor.
EXACT = ["neg", "abs", "not", "floor", "add", "sub", "mul", "div", "and", "or", "xor", "shr"]
EXACT += ["eq", "lt", "le", "where", "neg", "add", "mul"]
FAILURE = Failure(IndexError, "out of range")
ROWS = sizes.symbol("s0")


def random_tensor(random: Random, dtype: torch.dtype, shape) -> torch.Tensor:
    pool = FLOATS if dtype.is_floating_point else [0, 0, 1, 1, 2, 3, -1]
    numbers = [random.choice(pool) for _ in range(math.prod(shape))]
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return torch.tensor(numbers, dtype=wide).to(dtype).view(shape)


def random_inputs(graph: Graph, seed: int) -> list[torch.Tensor]:
    random = Random(seed)
    bindings = {ROWS: random.randint(1, 4)}
    return [
        random_tensor(random, x.dtype, [sizes.evaluate(n, bindings) for n in x.shape])
        for x in graph.inputs
    ]


def random_graph(seed: int) -> Graph:
    return _Generator(Random(seed)).graph()


class _Generator:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.emit = Builder()
        shapes = [(ROWS, 4), self.shape(), self.shape()]
        types = [TensorType(random.choice(DTYPES), s, sizes.dense_strides(s)) for s in shapes]
        self.inputs = [Value(type) for type in types]
        self.values = list(self.inputs)

    def graph(self) -> Graph:
        steps = [self.pointwise] * 4 + [self.index] * 4 + [self.cast, self.cat] * 2
        steps += [self.source, self.reshape, self.reduce, self.gather, self.copy, self.update]
        steps += [self.repeat, self.split_and_join, self.call]
        for _ in range(self.random.randint(3, 24)):
            if self.random.random() < 0.1:
                region = self.random.choice([None, Region(0, "a"), Region(1, "a", strict=True)])
                self.emit.origin = Origin("aten.any", None, region)
            x = self.random.choice(self.values[-3:] * 3 + self.values)
            result = self.random.choice(steps)(x)
            if result is not None and result.rank <= 4:
                self.values.append(result)
        outputs = [self.copy(x) for x in self.values[-2:] + self.random.sample(self.values, 3)]
        return Graph(self.inputs, self.emit.ops, outputs, {ROWS: 3})

    def shape(self):
        return tuple(self.random.choices([1, 1, 2, 3, 4, 4, 0], k=self.random.randint(0, 3)))

    def scalar(self, dtype, shape=()):
        value = random_tensor(self.random, dtype, ()).item()
        if dtype == torch.int64 and self.random.random() < 0.3:
            value = self.random.choice([ROWS, ROWS - 2])
        x = self.emit("scalar", value=value, dtype=dtype)
        return self.emit("index", x, shape=shape, map=()) if shape else x

    def like(self, dtype, shape):
        matches = [x for x in self.values if (x.dtype, x.shape) == (dtype, shape)]
        if matches and self.random.random() < 0.5:
            return self.random.choice(matches)
        return self.scalar(dtype, self.random.choice([shape, ()]))

    def source(self, _):
        dtype = self.random.choice(DTYPES)
        match self.random.randrange(3):
            case 0:
                return self.emit("iota", size=self.random.choice([1, 3, 4, ROWS]))
            case 1:
                return self.scalar(dtype, self.shape())
        return self.emit("constant", data=random_tensor(self.random, dtype, self.shape()))

    def pointwise(self, x):
        name = self.random.choice([n for n in EXACT if x.dtype in POINTWISE[n].dtypes])
        operands = [x, self.like(x.dtype, x.shape)][: POINTWISE[name].arity]
        self.random.shuffle(operands)
        condition = [self.like(torch.bool, x.shape)] if name == "where" else []
        return self.emit(name, *condition, *operands)

    def cast(self, x):
        # Casting NaN or a large float to an integer is undefined.
        floats = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool]
        dtype = self.random.choice(floats if x.dtype.is_floating_point else DTYPES)
        there = self.emit("cast", x, dtype=dtype, implicit=self.random.random() < 0.5)
        can_return = x.dtype.is_floating_point or not dtype.is_floating_point
        if can_return and self.random.random() < 0.5:
            return self.emit("cast", there, dtype=x.dtype)
        return there

    def index(self, x):
        order = list(range(x.rank))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        shape, map = [], {}
        for axis in order:
            if self.random.random() < 0.2:
                shape.append(self.random.choice([1, 2, ROWS]))
            extent, at = x.shape[axis], len(shape)
            choice = self.random.randrange(6)
            if choice == 0 and extent != 0:
                map[axis] = Coordinate((), sizes.sub(extent, 1))
                continue
            if choice == 1:
                map[axis] = Coordinate(((at, -1),), sizes.sub(extent, 1))
            elif choice == 2 and isinstance(extent, int) and extent:
                start, step = self.random.randrange(extent), self.random.randint(1, 2)
                map[axis] = Coordinate(((at, step),), start)
                extent = self.random.randint(1, len(range(start, extent, step)))
            else:
                map[axis] = follow(at)
            shape.append(extent)
        return self.emit("index", x, shape=tuple(shape), map=tuple(map[a] for a in range(x.rank)))

    def reshape(self, x):
        flat = (sizes.product(x.shape),)
        return self.emit(
            "reshape", x, shape=self.random.choice([flat, (1, *x.shape), x.shape[::-1]])
        )

    def cat(self, x):
        if x.rank == 0:
            return None
        axis = self.random.randrange(x.rank)
        shape = (*x.shape[:axis], self.random.randint(0, 2), *x.shape[axis + 1 :])
        parts = [x, self.random.choice([x, self.scalar(x.dtype, shape)])]
        self.random.shuffle(parts)
        return self.emit("cat", *parts, axis=axis)

    def split_and_join(self, x):
        if x.rank == 0 or not isinstance(x.shape[0], int):
            return None
        parts, rest, start = [], tuple(map(follow, range(1, x.rank))), 0
        for _ in range(3):
            start = self.random.choice([start, start, self.random.randint(0, x.shape[0])])
            count = self.random.randint(0, x.shape[0] - start)
            first = Coordinate(((0, 1),), start)
            parts.append(self.emit("index", x, shape=(count, *x.shape[1:]), map=(first, *rest)))
            start += count
        return self.emit("cat", *parts, axis=0)

    def reduce(self, x):
        combiners = COMBINERS[:2] if x.dtype.is_floating_point else COMBINERS
        combine = self.random.choice(combiners)
        if x.dtype not in POINTWISE[combine].dtypes:
            return None
        axes = tuple(axis for axis in range(x.rank) if self.random.random() < 0.5)
        if axes and self.random.random() < 0.2:
            return self.emit("scan", x, combine=combine, axis=axes[0])
        return self.emit("reduce", x, combine=combine, axes=axes)

    def gather(self, x):
        if x.rank == 0 or x.shape[0] == 0:
            return None
        index = self.emit("iota", size=self.random.choice([1, x.shape[0], x.shape[0]]))
        if self.random.random() < 0.5:
            last = self.emit("scalar", value=sizes.sub(x.shape[0], 1), dtype=torch.int64)
            index = self.emit("sub", last, index)
        index = self.emit("index", index, shape=(*index.shape, *x.shape[1:]), map=(follow(0),))
        return self.emit("gather", x, index, axes=(None, *range(1, x.rank)), failure=FAILURE)

    def copy(self, x):
        order = list(range(x.rank))[:: self.random.choice([1, 1, -1])]
        strides = sizes.dense_strides(x.shape, order)
        return self.emit("materialize", x, strides=strides, barrier=self.random.random() < 0.2)

    def update(self, _):
        target = self.random.choice(self.inputs)
        self.emit.op("update", target, self.copy(self.scalar(target.dtype, target.shape)))

    def call(self, x):
        x = self.copy(x)
        return self.emit(
            "call",
            x,
            target=torch.ops.aten.clone.default,
            args=(Operand(0),),
            kwargs={},
            types=(x.type,),
            reason=self.random.choice([None, "no lowering"]),
        )

    def repeat(self, x):
        return self.emit(x.op.name, *x.op.operands, **x.op.attrs) if x.op else None
