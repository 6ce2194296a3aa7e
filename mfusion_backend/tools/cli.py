"""The `mfusion` command. Its commands import late, so that --help does not wait for Dynamo."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from mfusion_backend.tools.pipes import run_until_pipe_closes


def main(argv: Sequence[str] | None = None) -> int:
    return run_until_pipe_closes(lambda: _run_command(argv))


def _run_command(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="mfusion", description="A fusion compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=version("mfusion-backend"))
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("demo", help="compile a small model and a region, and compare with eager")
    commands.add_parser("doctor", help="say which generators work here, and what the others lack")
    precompiler = commands.add_parser("precompile", help="build Ascend C kernels, with no NPU")
    argv = sys.argv[1:] if argv is None else argv
    if "precompile" in argv:  # this imports torch, which `doctor` must be able to find broken
        _add_precompile_arguments(precompiler)
    arguments = parser.parse_args(argv)

    if arguments.command == "doctor":
        from mfusion_backend.tools import doctor

        return doctor.run()

    if arguments.command == "demo":
        from mfusion_backend.tools import demo

        demo.run()
        return 0

    from mfusion_backend.errors import UserError

    if arguments.model is None and (arguments.dynamic or arguments.training):
        precompiler.error("--dynamic and --training need a model")
    if arguments.dtype and arguments.model and arguments.stock is None:
        precompiler.error("--dtype is for --stock; a model has dtypes of its own")
    try:
        return _precompile(arguments)
    except (UserError, OSError) as error:
        print(f"mfusion precompile: {error}", file=sys.stderr)
        return 1


def _add_precompile_arguments(parser: argparse.ArgumentParser) -> None:
    from mfusion_backend.tools.stock import DTYPES, STOCK

    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="FILE:FUNCTION",
        help="returns (model, inputs), or yields such pairs; on meta tensors nothing is computed",
    )
    add("--soc", required=True, help="such as Ascend910B4 or Ascend910_9391")
    add(
        "--stock",
        nargs="*",
        choices=STOCK,
        metavar="OP",
        help=f"the stock library, which is the default, or some of it: {', '.join(STOCK)}",
    )
    add("--dtype", nargs="+", choices=DTYPES, help="of the stock library (default: all)")
    add("--dynamic", action="store_true", help="trace the model as torch.compile(dynamic=True)")
    add("--training", action="store_true", help="add the model's forward and backward kernels")
    add("--options", type=json.loads, metavar="JSON", help="as torch.compile will be given")
    add("--output", type=Path, metavar="FOLDER", help="default: `precompiled` in the cache")
    add("--jobs", type=_positive, help="compilers to run at once (default: one for each core)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _precompile(arguments: argparse.Namespace) -> int:
    from dataclasses import replace

    from mfusion_backend.codegen.chips import ascend_chip
    from mfusion_backend.errors import UserError
    from mfusion_backend.options import Options
    from mfusion_backend.runtime.ascendc.precompiled import Folder, default_folder
    from mfusion_backend.toolchains.ascendc import require_ascendc
    from mfusion_backend.tools import precompile
    from mfusion_backend.tools.stock import DTYPES, STOCK

    require_ascendc(ascend_chip(arguments.soc))
    options = Options.parse(arguments.options)
    folder = Folder(arguments.output.absolute()) if arguments.output else default_folder()
    folder.path.mkdir(parents=True, exist_ok=True)  # fails now, and not after minutes of tracing

    collector = precompile.Collector(
        replace(options, kernel_generator="ascendc", soc=arguments.soc)
    )
    if arguments.model is not None:
        examples = precompile.load_examples(arguments.model)
        collector.add_model(examples, dynamic=arguments.dynamic, training=arguments.training)
        if not collector.codes:
            raise UserError(f"{arguments.model} has no op that a kernel would compute")
    if arguments.model is None or arguments.stock is not None:
        collector.add_stock(
            [spelling for name in arguments.stock or STOCK for spelling in STOCK[name]],
            [DTYPES[name] for name in arguments.dtype or DTYPES],
        )
    return precompile.build(list(collector.codes.values()), folder, arguments.jobs)
