"""Gives matrix products to the cube cores of an NPU, which share only main memory with its vector
cores. A factor that is no plain matrix is first gathered into the workspace by the vector cores.
"""

from collections.abc import Sequence
from dataclasses import replace

from mfusion_backend.ir import sizes
from mfusion_backend.schedule.affine import make_affine
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.align import align
from mfusion_backend.schedule.dots import is_dot, is_product
from mfusion_backend.schedule.factors import (
    Matrices,
    as_matrices,
    factor_type,
    merging,
    walks_as_one,
)
from mfusion_backend.schedule.kernel import (
    CUBE_TILE,
    Cube,
    CubeForm,
    Matmul,
    Reduction,
    Section,
    Stage,
    Store,
)
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write, nodes_of, walk
from mfusion_backend.schedule.output_stage import STRIP, output_stage
from mfusion_backend.schedule.phases import Phaser, side_by_side
from mfusion_backend.schedule.sections import build_sections
from mfusion_backend.schedule.target import Target

Phases = list[list[Section]]


def suits_the_cube(writes: Sequence[Write]) -> bool:
    """Attention does not: it would store its scores."""
    nodes = nodes_of(writes)
    factors = walk(node.args[0] for node in nodes if is_product(node))
    powers = walk(node for node in factors if node.op == "exp")
    peaks = walk(node for node in powers if node.op == "reduce" and not is_product(node))
    return any(map(_is_taken, nodes)) and not any(map(is_product, peaks))


def _is_taken(node: Node) -> bool:
    if not is_dot(node) or not all(sizes.at_most(1, axis.extent) for axis in node.bound):
        return False
    return factor_type(node) is not None


class CubePhaser:
    def __init__(self, algebra: Algebra, target: Target, phaser: Phaser) -> None:
        self._algebra = algebra
        self._target = target
        self._phaser = phaser
        self.products: list[bool] = []  # whether each runs on the cube

    def arrange(self, writes: list[Write]) -> Phases:
        """`writes` are one nest."""
        algebra = self._algebra
        # The last products go first. What they multiply is then the epilogue of the earlier ones.
        outermost = walk((x for write in writes for x in write.roots), lambda x: not _is_taken(x))
        ready = list(filter(_is_taken, outermost))
        if not ready:
            self.products += [False for node in nodes_of(writes) if is_product(node)]
            return [
                [x for nest in phase for x in build_sections(nest, algebra, self._target)]
                for phase in self._phaser.arrange(writes)
            ]
        self.products += [True] * len(ready)
        gathers: list[Write] = []
        products = {x: as_matrices(x, writes, algebra, gathers) for x in ready}
        self._phaser.workspaces += [write.buffer for write in gathers]
        before = self._anew([piece for write in gathers for piece in make_affine(write, algebra)])
        if section := self._with_epilogue(writes, products):
            return [*before, [section]]
        results = {node: self._stored(node, product) for node, product in products.items()}
        rewrite = Rewrite(algebra, nodes=results.get)
        sections = [self._section("whole", {results[node]: x}) for node, x in products.items()]
        return [*before, sections, *self._anew([rewrite.write(write) for write in writes])]

    def _anew(self, writes: list[Write]) -> Phases:
        is_scatter = any(write.is_scatter for write in writes)
        nests = [writes] if is_scatter else align(writes, self._algebra)
        return side_by_side(*map(self.arrange, nests))

    def _stored(self, node: Node, product: Matrices) -> Node:
        """Loads the sums from a workspace, whose rows are whole strips."""
        outer, columns = (*product.batch, *product.rows), product.columns
        pitch = sizes.mul(sizes.ceil_div(sizes.product(a.extent for a in columns), STRIP), STRIP)
        index = Index.sum([(Index.dense(outer), pitch), (Index.dense(columns), 1)])
        size = sizes.product([pitch, *(axis.extent for axis in outer)])
        self._phaser.workspaces.append(buffer := Buffer("workspace", node.dtype, size))
        return self._algebra.node("load", node.dtype, attr=buffer, index=index)

    def _with_epilogue(self, writes: list[Write], products: dict[Node, Matrices]) -> Section | None:
        """If the writes take each sum on its own, so that they can follow tile by tile."""
        algebra, first = self._algebra, next(iter(products.values()))
        axes = {*first.batch, *first.rows, *first.columns}
        if any((x.batch, x.rows, x.columns) != first[:3] for x in products.values()):
            return None
        if any(write.is_scatter or set(write.axes) != axes for write in writes):
            return None
        batch = Index.sum((Index.of(axis), CUBE_TILE**2) for axis in first.batch)
        parts = [(batch, 1), (Index.dense(first.rows), CUBE_TILE), (Index.dense(first.columns), 1)]
        sums = {
            node: algebra.load(Buffer("workspace", node.dtype, CUBE_TILE**2), Index.sum(parts))
            for node in products
        }
        writes = list(map(Rewrite(algebra, nodes=sums.get).write, writes))
        nodes = nodes_of(writes)
        indices = [*(w.index for w in writes), *(x.index for x in nodes if x.index is not None)]
        runs = first.rows, first.columns
        if any(x.is_binder for x in nodes) or not all(walks_as_one(indices, run) for run in runs):
            return None
        rewrite = Rewrite(algebra, merged := merging(*runs))
        writes = list(map(rewrite.write, writes))
        section = self._section("handed", {sums[node]: x for node, x in products.items()}, merged)
        assert section.cube is not None
        if len(writes) == 1 and (matmul := output_stage(writes[0], section.cube)):
            (write,) = writes
            stage = Stage(tuple(section.tiles), (Store(write.buffer, write.index, write.value),))
            cube = replace(section.cube, form="output", products=(matmul,))
            return replace(section, stages=(*section.stages, stage), cube=cube)
        ((nest,),) = Phaser(algebra, self._target, None).arrange(writes)
        if set(nest.outer) != axes - merged.keys() | {section.cube.rows, section.cube.columns}:
            return None
        (epilogue,) = build_sections(nest, algebra, self._target)
        return replace(epilogue, stages=(*section.stages, *epilogue.stages), cube=section.cube)

    def _section(
        self,
        form: CubeForm,
        products: dict[Node, Matrices],
        merged: dict[Axis, Index] | None = None,
    ) -> Section:
        """`products` are by the loads that read their sums."""
        algebra, first = self._algebra, next(iter(products.values()))
        merged = merged or merging(first.rows, first.columns)
        rows, columns = (merged[run[-1]].axis_terms()[0][0] for run in (first.rows, first.columns))
        tiles = dict.fromkeys(first.batch, 1) | {rows: CUBE_TILE, columns: CUBE_TILE}
        matmuls, stages = [], []
        for sums, product in products.items():
            rewrite = Rewrite(algebra, merged | (deep := merging(product.depth)))
            ((depth, _),) = deep[product.depth[-1]].axis_terms()
            left, right = rewrite.node(product.left), rewrite.node(product.right)
            index = rewrite.index(sums.address)
            matmuls.append(Matmul(left, right, depth, sums.attr, index))
            factors = (algebra.cast(x, sums.dtype) for x in (left, right))
            body = algebra.node("product", sums.dtype, *factors)
            total = Reduction(sums.attr, index, body, "add", accumulates=False)
            stages.append(Stage((*tiles, depth), (), (total,), frozenset([depth])))
        cube = Cube(form, first.batch, rows, columns, tuple(matmuls))
        return Section(dict(tiles), tuple(stages), (), cube=cube)
