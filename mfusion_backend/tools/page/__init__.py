"""A report as one HTML page. Jinja escapes every value, and the script only shows and hides."""

import functools
import itertools
import linecache
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from mfusion_backend.files import write_atomically
from mfusion_backend.ir.graph import Location
from mfusion_backend.tools.figures import in_bytes, in_seconds
from mfusion_backend.tools.page.rails import draw_rails
from mfusion_backend.tools.report import Report, Step, Unfused

_CONTEXT = 2  # lines before and after each of a step's own


def save(report: Report, path: Path) -> None:
    write_atomically(path, render(report).encode())


def render(report: Report) -> str:
    reports = {"Forward": report} | ({"Backward": report.backward} if report.backward else {})
    texts: dict[str, int] = {}  # layers share their code, so each text is stored once
    page = (
        _environment()
        .get_template("page.html")
        .render(
            name=report.name,
            views=[_View(title, own) for title, own in reports.items()],
            texts=texts,
            number_of=lambda text: texts.setdefault(text, len(texts)),
        )
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": in_bytes,
        "seconds": in_seconds,
        "excerpts": _excerpts,
        "basename": os.path.basename,
    }
    return environment


class _View:
    """The forward or the backward half of the page."""

    def __init__(self, title: str, report: Report) -> None:
        self.title, self.report = title, report
        self.pairs_of: dict[Step, list[Unfused]] = defaultdict(list)
        self.reasons: dict[str, dict[tuple[str, ...], list[Unfused]]] = defaultdict(dict)
        for pair in report.unfused:
            self.pairs_of[pair.producer].append(pair)
            self.pairs_of[pair.consumer].append(pair)
            key = pair.producer.name, pair.consumer.name, pair.reason
            self.reasons[pair.cause].setdefault(key, []).append(pair)
        self.rails = draw_rails([(x.producer.number, x.consumer.number) for x in report.unfused])
        self.heaviest = max(map(self.weight, report.steps), default=0) or 1
        alike: dict[Any, list[Step]] = defaultdict(list)
        for step in report.steps:
            alike[step.name, step.region, step.least_bytes, *step.lines].append(step)
        self.repeats = sorted(alike.values(), key=lambda steps: -sum(map(self.weight, steps)))
        self.twins = {step: steps for steps in self.repeats for step in steps}
        self.next_twin = {a: b for x in self.repeats for a, b in itertools.pairwise([*x, x[0]])}

    @functools.cached_property
    def is_timed(self) -> bool:
        return self.report.seconds is not None

    def weight(self, step: Step) -> float:
        return (step.seconds or 0) if self.is_timed else step.least_bytes


@dataclass(frozen=True)
class _Excerpt:
    file: str
    lines: list[tuple[int, str, bool]]  # a number, the text, and whether the step has its ops


def _excerpts(places: Sequence[Location]) -> Iterator[_Excerpt]:
    for file in dict.fromkeys(place.file for place in places):
        own = {place.line: place.code for place in places if place.file == file}
        # The file may have changed or gone since it was traced.
        if any(linecache.getline(file, n).strip() != code or not code for n, code in own.items()):
            yield _Excerpt(file, [(n, code, True) for n, code in sorted(own.items())])
            continue
        near = sorted({n + step for n in own for step in range(-_CONTEXT, _CONTEXT + 1)})
        for _, run in itertools.groupby(enumerate(near), key=lambda pair: pair[1] - pair[0]):
            texts = {n: linecache.getline(file, n).rstrip() for _, n in run}
            # What lies outside all functions may be a setting that is not meant to be shared.
            lines = {n: text for n, text in texts.items() if n in own or text[:1].isspace()}
            indent = min(len(text) - len(text.lstrip()) for text in lines.values())
            yield _Excerpt(file, [(n, text[indent:], n in own) for n, text in lines.items()])
