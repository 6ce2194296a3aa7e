"""The command line. It imports the compiler late, so that --help does not wait for PyTorch."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mfusion_backend.codegen.generators import GENERATORS
from mfusion_backend.files import write_atomically
from mfusion_backend.tools.pipes import run_until_pipe_closes

PASSES = {
    "convert-torch-to-mfuse": "turn Torch-dialect MLIR into IR, as reading it always does",
    "remove-dead": "drop the ops that no result or effect needs",
    "check-unread-elements": "keep eager's errors for indices that no result needs",
    "fold-constants": "compute what depends on no input",
    "keep-fp32": "skip the rounding between bf16 or fp16 ops",
    "canonicalize": "simplify arithmetic and views, changing no bit of a result",
    "merge-duplicates": "compute equal ops once",
    "legalize": "rewrite what the generator's machine lacks, or does slowly",
    "insert-stores": "choose the values that start out in memory",
    "cluster": "insert stores, and group the ops into kernels",
    "mfuse-dvm-cluster": "cluster, with --kernel-generator dvm",
    "mfuse-akg-cluster": "cluster, with --kernel-generator akg",
    "mfuse-bisheng-cluster": "cluster, with --kernel-generator bisheng",
    "outline-mfuse-fused-subgraphs": "name each kernel, and print it before its graph",
    "inline-kernels": "undo clustering",
    "pipeline": "all that torch.compile does, from remove-dead to cluster",
}
_AKG_CLUSTER = re.compile(r"mfuse-(\w+)-cluster")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    _settle(arguments, parser)
    return run_until_pipe_closes(lambda: _run_command(arguments))


def _run_command(arguments: argparse.Namespace) -> int:
    name = "<stdin>" if arguments.file == "-" else arguments.file
    try:
        with _opened(arguments.file) as file:  # before the slow imports, so a typo shows at once
            from mfusion_backend.tools.opt.running import run_file

            with warnings.catch_warnings(record=True) as caught:
                text = run_file(file, name, arguments)
        for warning in caught:
            _report(name, "warning", warning.message)
        _write(text, arguments.output)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _report(error.filename or name, "error", error.strerror or error)
    except ValueError as error:
        return _report(name, "error", error)
    return 0


def _report(name: str, kind: str, message: Any) -> int:
    if hasattr(message, "column"):  # a ParseError, whose class would import PyTorch
        name, message = f"{name}:{message.line}:{message.column}", message.problem
    print(f"{name}: {kind}: {message}", file=sys.stderr)
    return 1


def _opened(name: str) -> Any:
    """Bytes that are not UTF-8 stay apart, so that the parser can say where they are."""
    source = sys.stdin.fileno() if name == "-" else name
    return open(source, encoding="utf-8", errors="surrogateescape", closefd=name != "-")


def _write(text: str, output: str) -> None:
    if output == "-":
        print(text, end="", flush=True)
    else:
        write_atomically(Path(output), text.encode())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mfusion-opt",
        usage="%(prog)s FILE|- [--PASS ...] [options]",
        description="Reads IR text or Torch-dialect MLIR, runs the passes in order, and prints IR.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=36),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="or - for standard input")
    add("--version", action="version", version=version("mfusion-backend"))
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add(
        "--emit",
        choices=("ir", "tile", "source", "mlir"),
        default="ir",
        help="IR (default), each kernel's tile program or source, or MLIR with groups outlined",
    )
    add(
        "--kernel-generator",
        choices=GENERATORS,
        metavar="NAME",
        help=f"whose rules apply: {', '.join(GENERATORS)} (default: cpu)",
    )
    add("--soc", help="such as Ascend910B4 (default) or Ascend950PR_9589")
    add("--precision", choices=("eager", "fast"), default="eager", help="as in torch.compile")
    add("--no-origins", action="store_true", help="leave out where each op came from")
    add(
        "--pass",
        dest="passes",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the same as --NAME; commas also separate names",
    )
    passes = parser.add_argument_group("passes")
    for name, summary in PASSES.items():
        passes.add_argument(
            f"--{name}", dest="passes", action="append_const", const=name, help=summary
        )
    return parser


def _settle(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Leaves one generator, and passes that name none."""
    if arguments.file is None:  # it may follow `--pass NAME`
        files = [word for word in arguments.passes if word.split(",")[0] not in PASSES]
        if not files:
            parser.error("name a file, or - for standard input")
        arguments.file = files[-1]
        arguments.passes.remove(arguments.file)
    names = [name for word in arguments.passes for name in word.split(",")]
    for name in names:
        if name not in PASSES:
            parser.error(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    if names and arguments.emit == "mlir":
        parser.error("--emit mlir runs the whole pipeline, so it takes no passes")
    implied = (found[1] for found in map(_AKG_CLUSTER.fullmatch, names) if found)
    generators = list(dict.fromkeys(filter(None, (*implied, arguments.kernel_generator))))
    if len({GENERATORS[name] for name in generators}) > 1:
        parser.error(f"{' and '.join(generators)} select different generators; choose one")
    arguments.kernel_generator = generators[0] if generators else "cpu"
    if arguments.soc and arguments.kernel_generator == "cpu":
        parser.error("--soc needs an NPU's generator, such as --kernel-generator triton")
    arguments.passes = [_AKG_CLUSTER.sub("cluster", name) for name in names]
