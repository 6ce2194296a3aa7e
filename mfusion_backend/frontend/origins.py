"""Where an FX node came from: its ATen op, the user's source line and its region."""

import functools
import os
import re
from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend import regions
from mfusion_backend.ir.graph import Location, Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")(.*))?')
LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def origin_of(node: fx.Node) -> Origin:
    name = op_name(node.meta.get("original_aten") or node.target)
    return Origin(name, _locate(node.meta.get("stack_trace")), regions.region_of(node))


@functools.lru_cache(maxsize=1024)
def op_name(target: Any) -> str:
    if hasattr(target, "overloadpacket"):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


@functools.lru_cache(maxsize=4096)
def _locate(stack_trace: str | None) -> Location | None:
    frames = _FRAME.findall(stack_trace or "")
    if not frames:
        return None
    users = [frame for frame in frames if not frame[0].startswith(LIBRARY_FOLDERS)]
    file, line, code = (users or frames)[-1]
    return Location(file, int(line), code.strip())
