import ctypes
import gc
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mfusion_backend.codegen.cpu.isa import AVX2, NEON, host_isa
from mfusion_backend.runtime import jit

THROUGH_A_SLOT = """
define i64 @answer(i64 %x) {
  %slot = alloca i64
  store i64 %x, ptr %slot
  br label %next
next:
  %y = load i64, ptr %slot
  ret i64 %y
}
"""


def compiled(number):
    return jit.compile_object(f"define i64 @answer() {{ ret i64 {number} }}", host_isa())


def answer(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("answer"))()


def test_libraries_may_define_the_same_symbol():
    libraries = [jit.load_object(compiled(number)) for number in range(3)]
    del libraries[1]
    assert [answer(library) for library in libraries] == [0, 2]


def test_a_library_outlives_those_loaded_after_it():
    first, other = jit.load_object(compiled(1)), compiled(2)
    assert all(answer(jit.load_object(other)) == 2 for _ in range(200))
    gc.collect()
    assert answer(first) == 1


def test_libm_and_constants_are_linked():
    source = """
    declare double @erf(double)
    define double @f(double %x) {
      %y = call double @erf(double %x)
      %z = fmul double %y, 2.5
      ret double %z
    }"""
    library = jit.load_object(jit.compile_object(source, host_isa()))
    f = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))
    assert f(0.5) == pytest.approx(2.5 * math.erf(0.5))


def test_stack_slots_become_registers():
    assert "rsp" not in jit.assembly(THROUGH_A_SLOT, AVX2)


def test_equal_sources_give_equal_objects():
    assert compiled(1) == compiled(1) != compiled(2)
    assert jit.compile_object(THROUGH_A_SLOT, NEON) != jit.compile_object(THROUGH_A_SLOT, AVX2)
    assert "LLVM" in jit.toolchain_version()


@pytest.mark.parametrize(
    "source", ["define nonsense", "define i64 @f() {\n%x = add i64 %x, 1\nret i64 %x }"]
)
def test_invalid_source_raises(source):
    with pytest.raises(RuntimeError):
        jit.compile_object(source, host_isa())


def test_missing_symbols_raise():
    with pytest.raises(RuntimeError):
        jit.load_object(compiled(1)).address("question")
    source = "declare void @absent() define void @f() { call void @absent() ret void }"
    with pytest.raises(RuntimeError):
        jit.load_object(jit.compile_object(source, host_isa())).address("f")


@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_object_raises(length):
    with pytest.raises(RuntimeError):
        answer(jit.load_object(compiled(1)[:length]))


def test_threads_compile_load_and_drop_at_once():
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda number: answer(jit.load_object(compiled(number))), range(100))
        assert list(results) == list(range(100))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_dropping_a_library_frees_its_code():
    def is_executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            start, end = (int(x, 16) for x in span.split("-"))
            if start <= address < end:
                return "x" in permissions
        return False

    library = jit.load_object(compiled(1))
    address = library.address("answer")
    assert is_executable(address)
    del library
    assert not is_executable(address)
