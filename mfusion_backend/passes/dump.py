"""Runs the stages of the pipeline, and prints or saves the IR between them when asked to."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mfusion_backend.errors import OptionError
from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.text import print_graph
from mfusion_backend.passes.rewriting import Pass

MAX_DUMPED_ELEMENTS = 2**14  # a frozen weight would bury the program, so its data is left out


@dataclass
class Dumper:
    graph_name: str
    prints: bool = False
    save_level: int = 0  # 1: after each stage; 2: after each pass too
    root: Path = Path("graphs")
    only_changes: bool = False
    _folder: Path | None = field(default=None, init=False)
    _count: int = field(default=0, init=False)

    @classmethod
    def from_environment(cls, graph_name: str) -> Self:
        return cls(
            graph_name,
            prints=_level("MFUSION_PRINT_IR", 1) == 1,
            save_level=_level("MFUSION_SAVE_IR", 2),
            root=Path(os.environ.get("MFUSION_SAVE_IR_PATH") or "graphs"),
            only_changes=_level("MFUSION_VERBOSE_IR_DUMP_ON_CHANGE", 1) == 1,
        )

    @property
    def enabled(self) -> bool:
        return self.prints or self.save_level > 0

    def run(self, graph: Graph, stages: Sequence[tuple[str, Sequence[Pass]]]) -> Graph:
        text = self._print(graph)
        self.text("input", text, ".mfir")
        for stage, passes in stages:
            for apply in passes:
                graph = apply(graph)
                if self.save_level == 2:
                    before, text = text, self._print(graph)
                    if text != before or not self.only_changes:
                        self._save(f"{stage}.{_pass_name(apply)}", text, ".mfir")
            text = self._print(graph)
            self.text(stage, text, ".mfir")
        return graph

    def text(self, name: str, text: str, suffix: str) -> None:
        """Dumps any other form of the program, such as a tile program or generated source."""
        if self.prints:
            print(f"# ---- {self.graph_name}: {name} ----\n{text.rstrip()}\n", file=sys.stderr)
        if self.save_level:
            self._save(name, text, suffix)

    def _print(self, graph: Graph) -> str:
        return print_graph(graph, max_elements=MAX_DUMPED_ELEMENTS) if self.enabled else ""

    def _save(self, name: str, text: str, suffix: str) -> None:
        file = f"{self._count:03}_{_file_name(name)}.{suffix.removeprefix('.')}"
        self._count += 1
        try:
            if self._folder is None:
                root = self.root.expanduser().absolute()
                root.mkdir(parents=True, exist_ok=True)
                prefix = f"{time.strftime('%Y%m%d-%H%M%S')}_{_file_name(self.graph_name)}_"
                # Created atomically, so no other graph, thread or process can get the same name.
                self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
            (self._folder / file).write_text(text, encoding="utf-8")
        except OSError as error:
            message = f"cannot save IR under {self.root} (MFUSION_SAVE_IR_PATH): {error}"
            raise OptionError(message) from None


def _level(variable: str, highest: int) -> int:
    value = os.environ.get(variable, "").strip() or "0"
    valid = [str(level) for level in range(highest + 1)]
    if value not in valid:
        raise OptionError(f"{variable}={value!r} is not valid; use one of {', '.join(valid)}")
    return int(value)


def _pass_name(apply: Pass) -> str:
    function = getattr(apply, "func", apply)  # a partial has no name of its own
    return getattr(function, "__name__", type(function).__name__)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:80]
