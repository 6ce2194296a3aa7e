"""Private names of torch, and what happens on a torch that mfusion is not tested with."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mfusion_backend
from mfusion_backend import UnsupportedTorchError, public_equivalents, torch_internals
from mfusion_backend.torch_version import make_placeholder

PACKAGE = Path(mfusion_backend.__file__).parent


def find_torch_names(path):
    """Yields the dotted names under `torch` that the file at `path` imports or reads."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (name for name in names if re.fullmatch(r"torch(\.\w+)+", name))


@pytest.fixture(scope="module")
def torch_names():
    paths = PACKAGE.rglob("*.py")
    return {(str(x.relative_to(PACKAGE)), name) for x in paths for name in find_torch_names(x)}


def test_private_names_are_in_one_module(torch_names):
    files = {file for file, name in torch_names if re.match(r"torch(?!\.ops\.).*\._[^_]", name)}
    assert files == {"torch_internals.py"}


def test_the_compiler_reads_global_state_through_the_cache_key(torch_names):
    getter = r"torch\.(backends\.|get_(default|num|autocast|float32)|(is|are)_\w+_enabled)"
    readers = {file for file, name in torch_names if re.match(getter, name)}
    # These run at call time, or in a path that the graph cache does not serve.
    exempt = ("typed/", "saving/", "accuracy/", "public_equivalents.py", "graph_cache.py")
    exempt += ("frontend/second_order.py",)
    exempt += ("frontend/layouts.py",)  # it runs only in the trace that makes the key
    assert {file for file in readers if not file.startswith(exempt)} == {"global_state.py"}


def test_each_required_name_exists():
    for paths in torch_internals.REQUIRED_NAMES.values():
        for name in paths:
            assert type(getattr(torch_internals, name)).__name__ != "Missing", name


def test_a_missing_name_raises_only_when_it_is_used():
    missing = make_placeholder("torch._gone", "typed compile")

    class Derived(missing):
        pass

    for use in (missing, Derived, lambda: missing.create, lambda: isinstance(1, missing)):
        with pytest.raises(UnsupportedTorchError, match=r"typed compile needs torch 2\.11.*_gone"):
            use()


def test_the_public_view_equals_the_private_one():
    base = torch.arange(24.0, requires_grad=True)[3:]
    views = [
        x.reinterpret_tensor(base, (2, 3), (1, 4), 2) for x in (public_equivalents, torch_internals)
    ]
    assert torch.equal(*views)
    assert len({(x.data_ptr(), x.stride(), x.requires_grad, x._base) for x in views}) == 1


PROGRAM = """
import torch
from mfusion_backend import backend, compatibility, fuse

def apply_region(x):
    with fuse.by_register():
        return x.sin().sum(0)

def apply_layer(x):
    return torch.sort((x @ x).relu()[1:])[0]

capture_count, capture = 0, backend.Compiler.capture
def count_captures(*args):
    global capture_count
    capture_count += 1
    return capture(*args)
backend.Compiler.capture = count_captures

x = torch.randn(8, 8)
for _ in range(2):
    torch.compiler.reset()
    compiled = torch.compile(apply_layer, backend="mfusion")
    torch.testing.assert_close(compiled(x), apply_layer(x))
with torch.profiler.profile() as profile:
    compiled(x)
names = {event.name for event in profile.events()}
assert capture_count == 2, "the cache skipped AOTAutograd"
assert "aten::empty_strided" in names and any(name.startswith("fused_") for name in names)
failures = compatibility.find_unsupported_features()
assert [line.partition(":")[0] for line in failures] == ["fuse module"], failures
try:
    torch.compile(apply_region, backend="mfusion")(x)
except Exception as error:
    print(error)
"""
# Its AOTAutograd drops the tags of regions.
FUTURE_TORCH = """
import torch, torch._dynamo.backends.common as common
torch.__version__ = "2.99.0"
trace = common.aot_module_simplified

def trace_without_tags(module, *args, **kwargs):
    for node in module.graph.nodes:
        node.meta.pop("custom", None)
    return trace(module, *args, **kwargs)

common.aot_module_simplified = trace_without_tags
"""


def test_a_future_torch_takes_no_shortcut_and_refuses_only_the_broken_feature(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FUTURE_TORCH)
    (tmp_path / "program.py").write_text(PROGRAM)
    search_path = os.pathsep.join([str(tmp_path), str(PACKAGE.parent)])
    process = subprocess.run(
        [sys.executable, tmp_path / "program.py"],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert re.search(r"fuse module needs torch 2\.11 to 2\.\d+.*2\.99\.0.*comptime", process.stdout)
