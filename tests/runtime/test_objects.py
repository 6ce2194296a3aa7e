import subprocess
import sys
import time

import pytest

from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.runtime import jit, objects

SOURCES = [f"define i64 @answer() {{ ret i64 {number} }}" for number in range(6)]


@pytest.fixture
def helpers(monkeypatch):
    """Any source is worth a helper. Gives the processes that were started."""
    started, start = [], subprocess.Popen

    def record(*args, **kwargs):
        started.append(start(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(objects, "_CHARACTERS_FOR_A_HELPER", 1)
    monkeypatch.setattr(subprocess, "Popen", record)
    yield started
    assert all(process.poll() is not None for process in started)


def compiled_here():
    return {source: jit.compile_object(source, host_isa()) for source in SOURCES}


def test_helpers_give_the_same_code(helpers, monkeypatch):
    expected, kept = compiled_here(), []

    def until_the_rest_is_taken(source, isa):
        kept.append(source)
        deadline = time.monotonic() + 60
        while any(p.poll() is None for p in helpers) and time.monotonic() < deadline:
            time.sleep(0.01)
        return expected[source]

    monkeypatch.setattr(jit, "compile_object", until_the_rest_is_taken)
    assert objects.compile_objects(SOURCES * 2, host_isa(), cores=3) == expected
    assert len(helpers) == 2 and len(kept) <= 1


@pytest.mark.parametrize("program", ["false", "echo", "/no/such/python"])
def test_what_a_helper_does_not_deliver_is_compiled_here(helpers, monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    assert objects.compile_objects(SOURCES, host_isa(), cores=2) == compiled_here()


def test_bad_source_raises_llvms_error(helpers):
    with pytest.raises(RuntimeError, match="parsing error"):
        objects.compile_objects([*SOURCES, "nonsense"], host_isa(), cores=2)
    assert len(helpers) == 1


def test_one_core_or_one_source_starts_no_process(helpers):
    objects.compile_objects(SOURCES, host_isa(), cores=1)
    objects.compile_objects(SOURCES[:1], host_isa(), cores=4)
    assert not helpers
