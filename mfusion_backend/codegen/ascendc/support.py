"""Puts into a generated file those parts of csrc/ascendc/support that it calls."""

import functools
import re
from importlib import resources

# Each header, after those that it includes, and the calls that need it.
_HEADERS = {
    "abi.h": "",
    "tiles.h": "",
    "copy.h": r"Copy(In|Out|Clipped|LookedUp)\(",
    "clip.h": r"Copy(Clipped|LookedUp)\(",
    "broadcast.h": r"Op::|Spread\(|CopyRows\(|Turn\(",
    "reduce.h": r"(Fold|ReduceRows)<",
    "scan.h": r"ScanFrom<",
    "shuffle.h": r"Iota\(|Shuffle\(",
    "transpose.h": r"Turn\(",
    "tiling.h": "",
    "grid.h": r"GridWalk<",
    "grid_tiling.h": r"GridWalk<",
    "cube.h": r"GridWalk<",
}


def with_support(code: str) -> str:
    used = (name for name, call in _HEADERS.items() if re.search(call, code))
    return "\n".join([*map(_inlined, used), code])


@functools.cache
def _inlined(name: str) -> str:
    path = resources.files("mfusion_backend.ascendc_sources") / "support" / name
    own = "|".join(map(re.escape, _HEADERS))
    text = re.sub(rf'#pragma once\n|#include "({own})"\n', "", path.read_text(encoding="utf-8"))
    return re.sub(r"\n{3,}", "\n\n", text)
