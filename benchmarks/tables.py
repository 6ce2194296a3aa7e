"""The command line of the benchmarks that make a row for each kernel on an Ascend SoC."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.cases import DTYPES, SIZES, Case
from benchmarks.fused import KERNELS
from benchmarks.report import table


def tabulate(
    name: str, description: str, measure: Callable[[Case, str], Any], argv: Sequence[str] | None
) -> None:
    """`measure` takes a case and the SoC, and returns a dataclass."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--soc", default="Ascend910B4")
    parser.add_argument("--name", nargs="+", choices=KERNELS, default=KERNELS, metavar="KERNEL")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=["large"])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args(argv)
    cases = [
        Case(kernel, size, dtype, "static")
        for kernel in arguments.name
        for dtype in arguments.dtype
        for size in arguments.size
    ]
    rows = [asdict(measure(case, arguments.soc)) for case in tqdm(cases, leave=False, disable=None)]
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    header = [column.replace("_", " ") for column in columns]
    print(table(header, [[str(row[column]) for column in columns] for row in rows]))
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{name}-{arguments.soc}.json"
    path.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
    print(f"Wrote {path}", file=sys.stderr)
