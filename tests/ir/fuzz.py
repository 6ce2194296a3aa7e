"""Mutates IR text, and lists each kind of fault once: `python -m tests.ir.fuzz SECONDS [SEED]`.

A text must either raise `ParseError`, or print as text that reads back and go through the passes.
"""

import functools
import itertools
import re
import signal
import sys
import time
import traceback
from pathlib import Path
from random import Random

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.parse import ParseError, parse_graphs
from mfusion_backend.ir.primitives import PRIMITIVES
from mfusion_backend.ir.text import print_graph
from mfusion_backend.ir.verify import verify
from mfusion_backend.pipeline import Pipeline
from mfusion_backend.tools.opt.running import passes_for
from tests.ir.random_graphs import random_graph

TESTS = Path(__file__).parents[1]
TOKEN = re.compile(r'"[^"\n]*"|[%\w.]+|\s+|.')
VOCABULARY = r"""
0 1 -1 2 7 65 4294967296 9223372036854775807 99999999999999999999 1e999 nan -0.0
f16 bf16 f64 u64 i8 bool c64 float8_e4m3fn bits8 qint8 object size(s0) host(f32[]{})
s0 s1 n? i0 i1 i63 s0**16 floordiv(s0,s1) max(s0,0) (s0-9) None True ... $0 $9
( ) [ ] { } , : = @ * - "" "\ud800" () [] {} body return
unpack effects barrier implicit axes=() axis=-1 offset=-1 combine=None stored=1
slice(1,2,3) complex(1,2) device("x") torch.int8 aten.add math.sqrt KeyError("")
"""
WORDS = [*PRIMITIVES, *VOCABULARY.split(), *"\u0663\u00e9\0\f"]


def samples() -> list[str]:
    files = [TESTS / "ir/sample_v1.mfir", *sorted(TESTS.glob("tools/opt/cases/*.mfir"))]
    texts = [re.sub(r"#.*", "", path.read_text()) for path in files]
    launches, primitives = texts[0].split('graph "primitives"')
    own = [launches, "graph" + primitives] * 8
    texts += [print_graph(random_graph(seed), origins=False) for seed in range(8)]
    return [*own, *texts[1:]]


def mutated(text: str, random: Random) -> str:
    for _ in range(random.choice((1, 1, 1, 1, 2, 3))):
        parts = text.splitlines(True) if random.random() < 0.15 else TOKEN.findall(text)
        weights = [
            1 + 9 * (_kind(x) in ("op", "dtype", "size")) if x.strip() else 0.1 for x in parts
        ]
        (place,) = random.choices(range(len(parts)), weights)
        old, other = parts[place], random.choice(parts)
        alike = [x for x in (*parts, *WORDS) if _kind(x) == _kind(old)]
        new = random.choice(
            ("", other, f"{old} {random.choice(WORDS)}", *random.choices(alike, k=9))
        )
        # Changing every use of a size or a dtype alike leaves more texts well typed.
        is_everywhere = random.random() < 0.5
        parts = [
            new if n == place or (is_everywhere and x == old) else x for n, x in enumerate(parts)
        ]
        text = "".join(parts) or text
    return text


@functools.cache
def _kind(word: str) -> object:
    if word in PRIMITIVES:
        return "op"
    if re.fullmatch(r"(b?f|[uc])\d+|i(8|16|32|64)|bool|float8\w+|\w+s8|qint8", word):
        return "dtype"
    return "size" if re.match(r"-?\d|[sin]\d|max\(|floordiv\(|\(s", word) else word[:1]


def check(text: str, pipeline: Pipeline) -> bool:
    """Whether the text is a graph."""
    try:
        graphs = parse_graphs(text)
    except ParseError:
        return False
    passes = passes_for(pipeline)
    del passes["cluster"], passes["insert-stores"]  # the pipeline has them, and comes last
    printed = "\n".join(map(print_graph, graphs))
    assert "\n".join(map(print_graph, parse_graphs(printed))) == printed
    for graph, steps in itertools.product(graphs, passes.values()):
        for step in steps:
            graph = step(graph)
        verify(graph)
    if len(text) % 4 == 0:  # generating takes much longer
        list(pipeline.listings(graph))
    return True


def main(seconds: float, seed: int) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    texts, random, faults = samples(), Random(seed), set()
    pipeline = Pipeline("cpu")
    end, tried, valid = time.process_time() + seconds, 0, 0
    while time.process_time() < end:
        source = random.choice(texts)
        text, tried = mutated(source, random), tried + 1
        signal.setitimer(signal.ITIMER_VIRTUAL, 2)
        try:
            valid += text != source and check(text, pipeline)
        except Exception as error:
            cause = error.__cause__ or error
            frames = traceback.extract_tb(cause.__traceback__)
            frame = next((x for x in frames[::-1] if "mfusion_backend" in x.filename), frames[-1])
            rule = (
                re.sub(r"\d+|\(.*\)", "", str(cause))[:40] if isinstance(cause, InvalidIR) else ""
            )
            if (fault := (type(cause), frame.filename, frame.lineno, rule)) not in faults:
                faults.add(fault)
                changed = [line for line in text.splitlines() if line not in source.splitlines()]
                print(f"{Path(frame.filename).name}:{frame.lineno} {cause!r:.150}")
                print(*(f"    {line.strip():.150}" for line in changed[:3]), sep="\n")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"{tried} texts, {valid} of them valid; {len(faults)} kinds of fault")


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
