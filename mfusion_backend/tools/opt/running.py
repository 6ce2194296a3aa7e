"""Reads a file, applies the passes that the command line names, and prints the result."""

import argparse
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TextIO

from mfusion_backend.errors import GroupFailure, InvalidIR, UserError
from mfusion_backend.ir import tokens
from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.parse import File
from mfusion_backend.ir.text import print_graph
from mfusion_backend.ir.tokens import ParseError
from mfusion_backend.ir.verify import verify
from mfusion_backend.mlir import limits
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.checks import check_unread_elements
from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from mfusion_backend.passes.cluster import cluster
from mfusion_backend.passes.fold import fold_constants
from mfusion_backend.passes.kernels import complete_hints, inline_kernels, is_fused, outline_kernels
from mfusion_backend.passes.precision import keep_fp32
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.passes.stores import insert_stores
from mfusion_backend.pipeline import Pipeline

# Past the comments of either language. An alias of MLIR, such as `#map = ...`, looks like one.
_MLIR = re.compile(r'\ufeff?(?:\s++|(?:#|//).*+)*+(?:(?:builtin\.)?module|func\.|["!%]|\{-#)')
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_COMMENTS = {".tile": "#", ".py": "#", ".ll": ";", ".asc": "//"}


def run_file(file: TextIO, name: str, arguments: argparse.Namespace) -> str:
    """Raises `ValueError`, which is a `ParseError` if it has a place in the file."""
    pipeline = Pipeline(arguments.kernel_generator, arguments.soc, arguments.precision)
    text = file.read(tokens.MAX_CHARACTERS + 1)
    is_mlir = _MLIR.match(text) is not None
    if is_mlir:
        text += file.read(limits.MAX_CHARACTERS + 1 - len(text))
    if not text.isascii() and (found := _NOT_UTF8.search(text)):
        raise ParseError.at(text, found.start(), "this is not UTF-8 text")
    with _step("reading"):
        if is_mlir:
            from mfusion_backend.mlir import modules

            if arguments.emit == "mlir":
                return modules.fuse(text, name, pipeline)
            source, graphs = None, modules.import_graphs(text, name, pipeline)
        elif arguments.emit == "mlir":
            raise InvalidIR("--emit mlir needs Torch-dialect MLIR as its input")
        else:
            source = File(text)
            graphs = source.graphs
    return "\n".join(x for graph in graphs for x in _run_graph(graph, source, arguments, pipeline))


def passes_for(pipeline: Pipeline) -> dict[str, list[Pass]]:
    """Those that choose or shape kernels start from a graph that has none."""
    group = functools.partial(cluster, scheduler=pipeline.scheduler)
    unfuse: list[Pass] = [inline_kernels, complete_hints]
    return {
        "convert-torch-to-mfuse": [],
        "remove-dead": [remove_dead],
        "check-unread-elements": [*unfuse, check_unread_elements],
        "fold-constants": [fold_constants],
        "keep-fp32": [keep_fp32],
        "canonicalize": [canonicalize],
        "merge-duplicates": [merge_duplicates],
        "legalize": [*unfuse, *pipeline.toolchain.legalization()],
        "insert-stores": [*unfuse, insert_stores],
        "cluster": [*unfuse, remove_dead, pipeline.check, insert_stores, group],
        "outline-mfuse-fused-subgraphs": [outline_kernels],
        "inline-kernels": [inline_kernels],
        "pipeline": [*unfuse, remove_dead, pipeline.check, pipeline.run],
    }


def _run_graph(
    graph: Graph, source: File | None, arguments: argparse.Namespace, pipeline: Pipeline
) -> Iterator[str]:
    passes = passes_for(pipeline)

    def apply(name: str, graph: Graph) -> Graph:
        with _step(f"--{name}", source):
            for step in passes[name]:
                graph = replace(step(graph), name=graph.name)
        return graph

    for name in arguments.passes:
        graph = apply(name, graph)
    if arguments.emit == "ir":
        with _step("printing"):
            verify(graph)
            yield print_graph(graph, origins=not arguments.no_origins)
        return
    graph = graph if is_fused(graph) else apply("pipeline", graph)
    with _step(f"--emit {arguments.emit}", source):
        for name, text, suffix in pipeline.listings(complete_hints(pipeline.check(graph))):
            if (suffix == ".tile") == (arguments.emit == "tile"):
                yield f"{_COMMENTS[suffix]} ---- {name} ----\n{text.rstrip()}\n"


@contextmanager
def _step(name: str, source: File | None = None) -> Iterator[None]:
    """Turns any failure into an error for the user, at the op that it is blamed on."""
    try:
        yield
    except ParseError:
        raise
    except Exception as error:
        origins, cause = [], error
        if isinstance(error, GroupFailure) and isinstance(error.__cause__, Exception):
            origins, cause = error.origins, error.__cause__
        problem = str(cause)
        if not isinstance(cause, InvalidIR | UserError | ImportError):
            problem = f"{name} failed with {type(cause).__name__}: {problem}"
        for place in filter(None, map(source.place_of, origins) if source else ()):
            raise ParseError(place.line, place.column, problem) from error
        raise ValueError(problem) from error
