import linecache
from dataclasses import replace

from mfusion_backend.runtime.triton.modules import ast_source, load_kernel
from tests.runtime.triton.programs import needs_triton, program

pytestmark = needs_triton


def fill(value):
    return program(f"tl.store(out + i, {value}, i < n)", {"n": "i32", "out": "*fp32"})


def test_kernels_of_one_name_keep_their_own_source():
    first = load_kernel(fill(1.5))
    linecache.checkcache()
    assert "2.5" in load_kernel(fill(2.5)).src and "1.5" in first.src
    assert load_kernel(fill(1.5)) is first


def test_only_cuda_is_told_of_alignment():
    aligned = replace(fill(0.0), aligned=("out",))
    assert ast_source(aligned, "cuda").attrs == {(1,): [["tt.divisibility", 16]]}
    assert ast_source(aligned, "npu").attrs == {}
