"""What becomes of a whole module: IR graphs, or the module again with its groups outlined."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.tokens import ParseError
from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.dialect import Operation
from mfusion_backend.mlir.groups import Marks, Step, arrange
from mfusion_backend.mlir.outlining import outline
from mfusion_backend.mlir.reader import read_function
from mfusion_backend.mlir.tidying import tidy
from mfusion_backend.pipeline import Pipeline
from mfusion_backend.recovery import recovering
from mfusion_backend.torch_internals import unset_fake_temporarily

MAX_WEIGHT_BYTES = 32 * 2**20  # of all graphs together, so that their text can be read back


@unset_fake_temporarily()
def import_graphs(text: str, file: str, pipeline: Pipeline) -> list[Graph]:
    """A graph for each function, except those that are inlined into a caller and private."""
    module = dialect.parse(text)
    graphs, room = [], MAX_WEIGHT_BYTES
    with module.context:
        functions = list(_tidied(module))
        called = {
            op.attributes["callee"].value
            for function in functions
            for op in dialect.operations(function)
            if op.name == "func.call" and op.attributes["callee"].value != dialect.name_of(function)
        }
        scopes: dict[Operation, dict[str, Operation]] = {}
        for function in functions:
            scopes.setdefault(function.parent, {})[dialect.name_of(function)] = function
        for function in functions:
            name = dialect.name_of(function)
            if name not in called or not dialect.is_private(function):
                callees = scopes[function.parent]
                program = read_function(function, file, callees=callees, weight_bytes=room)
                room -= sum(weight.nbytes for weight in program.module.buffers())
                graphs.append(replace(pipeline.import_graph(program.module), name=name))
    if not graphs:
        raise ParseError(1, 1, "the module has no function whose body is a single block")
    return graphs


@unset_fake_temporarily()  # the caller may be a backend of torch.compile
def fuse(text: str, file: str, pipeline: Pipeline) -> str:
    module = dialect.parse(text)
    if not any(dialect.functions(module.operation)):
        raise ParseError(1, 1, "the text holds no function")
    with module.context:
        for function in list(_tidied(module)):
            if dialect.OUTLINED not in function.attributes and (
                steps := _steps(function, file, pipeline)
            ):
                outline(function, steps, pipeline.generator)
        module.operation.verify()
        return str(module)


def _tidied(module: Any) -> Iterator[Operation]:
    for function in filter(dialect.is_straight, dialect.functions(module.operation)):
        tidy(function)
        yield function


def _steps(function: Operation, file: str, pipeline: Pipeline) -> list[Step]:
    program = read_function(function, file)

    def attempt() -> list[Step]:
        imported = pipeline.import_graph(program.module)
        marks = Marks(imported, program)
        return arrange(function, program, marks, pipeline.run(imported))

    return recovering(program.module, attempt, lambda reason: [])
