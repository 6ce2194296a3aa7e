"""Hand-written kernels in Triton's interpreter, through the launcher."""

import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure, TensorType
from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.errors import WorkerError
from mfusion_backend.schedule.plan import HostScalar, Pointer, Slot, View
from tests.runtime.triton.programs import TYPES, needs_triton, program, run, runner, slot

pytestmark = needs_triton

N = sizes.symbol("n")
FLOATS = {"x": "*fp32", "out": "*fp32"}
DOUBLE = "tl.store(out + i, 2 * tl.load(x + i))"
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 1e-9, 30, -30, 2, 9]


def vector(length, stride=1):
    return TensorType(shape=(length,), dtype=torch.float32, strides=(stride,))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("grid", [3, N])
def test_sizes_come_from_each_call(grid):
    body = """
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        j = start.to(tl.int64) + i
        tl.store(out + j, 2 * tl.load(x + j, j < n), j < n)
    """
    x = Slot(vector(N))
    kernel = program(body, FLOATS | {"n": "i32"}, (Pointer(0), Pointer(1), N), grid=grid)
    double = runner([kernel], [x], [x], [Slot(vector(N))])
    for length in (1, 8, 61):
        values = torch.randn(length)
        assert torch.equal(double(values)[0], 2 * values)


@pytest.mark.parametrize("grid", [0, 1])
def test_empty_buffers(grid):
    assert (
        run("tl.store(out + i, tl.load(x + i, i < 0), i < 0)", torch.ones(0), grid=grid).numel()
        == 0
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_copies_each_dtype(dtype):
    x = (torch.arange(8) % 3).to(dtype)
    assert torch.equal(run("tl.store(out + i, tl.load(x + i))", x), x)


def test_an_update_keeps_the_gaps_of_its_output():
    base = torch.arange(16.0)
    x = Slot(vector(8, stride=2))
    kernel = program("tl.store(out + 2 * i, -1.0)", FLOATS)
    runner([kernel], [x], [x], [Slot(x.type)], in_place=((0, 0),))(base[::2])
    assert base.tolist() == [value if value % 2 else -1 for value in range(16)]


def test_overlapping_buffers_stay_one_memory():
    x = Slot(vector(9))
    body = "tl.store(out + i + 1, i)\ntl.store(out + i, tl.load(tail + i))"
    kernel = program(body, {"x": "*fp32", "tail": "*fp32", "out": "*fp32"})
    values = torch.zeros(9)
    runner([kernel], [x], [x, View(x, vector(8), 1)], [Slot(x.type)], in_place=((0, 0),))(values)
    assert values.tolist() == [*range(8), 7]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_inputs_may_be_read_only_memory():
    x = torch.frombuffer(mmap.mmap(-1, 32, prot=mmap.PROT_READ), dtype=torch.float32)
    assert run(DOUBLE, x).tolist() == [0] * 8


def test_what_the_kernel_does_not_write_is_poison():
    assert run("tl.store(out + i, 1.0, i < 6)", torch.ones(8)).isnan().tolist() == [0] * 6 + [1] * 2


def test_programs_share_a_workspace_that_starts_as_poison():
    x, signature = Slot(vector(8)), FLOATS | {"parts": "*fp32"}
    first = program("tl.store(parts + i, tl.load(x + i), i < 7)", signature)
    second = program("tl.store(out + i, tl.load(parts + 7 - i))", signature)
    (out,) = runner([first, second], [x], [x], [Slot(x.type)], workspaces=(8,))(torch.arange(8.0))
    assert_same(out, torch.tensor([math.nan, 6, 5, 4, 3, 2, 1, 0]))


@pytest.mark.parametrize(
    ("dtype", "value", "type", "name"),
    [
        (torch.float32, 0.1, "fp32", "float32"),
        (torch.float64, 0.1, "fp64", "float64"),
        (torch.float64, 0.25, "fp32", "float32"),
        (torch.bfloat16, -1.5, "fp32", "float32"),
        (torch.int64, 2**60 + 1, "i64", "int64"),
        (torch.int64, 1, "i64", "int64"),
        (torch.int32, -7, "i32", "int32"),
        (torch.bool, True, "i1", "int1"),
    ],
)
def test_host_scalars_have_the_type_of_the_signature(dtype, value, type, name):
    scalar = torch.tensor(value, dtype=dtype)
    body = f"tl.static_assert(s.dtype == tl.{name})\ntl.store(out, s)"
    kernel = program(body, {"s": type, "out": f"*{TYPES[dtype]}"}, (HostScalar(0), Pointer(1)))
    x = slot(scalar)
    assert torch.equal(runner([kernel], [x], [x], [slot(scalar)])(scalar)[0], scalar)


def test_a_size_that_overflows_its_type_is_an_error():
    x = Slot(vector(8))
    kernel = program(DOUBLE, FLOATS | {"n": "i32"}, (Pointer(0), Pointer(1), 2**31))
    with pytest.raises(WorkerError, match="int32"):
        runner([kernel], [x], [x], [Slot(x.type)])(torch.ones(8))


def test_a_failed_assertion_raises_its_failure():
    failures = (Failure(ZeroDivisionError, "zero"), Failure(IndexError, "index out of range"))
    body = f"tl.device_assert(tl.load(x + i) < 5, 'index out of range', mask=i < 7)\n{DOUBLE}"
    run(body, torch.tensor([0.0] * 7 + [9]), failures=failures)
    with pytest.raises(IndexError, match=r"^index out of range$"):
        run(body, torch.arange(8.0), failures=failures)
    with pytest.raises(WorkerError, match="assertion failed: index out of range"):
        run(body, torch.arange(8.0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tl.load(x + i + 1)", "a load reaches bytes 4 to 36 of buffer 0, which has 32"),
        ("tl.store(out + i - 1, 0.0)", "a store reaches bytes -4 to 28 of buffer 1"),
        ("tl.atomic_add(out + 8, 1.0)", "reaches bytes 32 to 36 of buffer 1"),
        ("tl.no_such_function(i)", "no_such_function"),
        ("libdevice.exp(i)", "takes fp32 alone or fp64 alone"),
    ],
)
def test_a_fault_is_reported_with_its_line(line, message):
    with pytest.raises(WorkerError, match=message) as caught:
        run(line, torch.ones(8))
    assert line in str(caught.value)


def test_an_interrupt_passes_through_the_launcher(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(workers, "ask", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(DOUBLE, torch.ones(8))


def test_an_error_is_raised_while_another_is_handled():
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(WorkerError, match="a load reaches"):
            run("tl.load(x + 8)", torch.ones(8))


def test_printing_does_no_harm():
    assert run(f"tl.device_print('i', i)\n{DOUBLE}", torch.ones(8)).tolist() == [2] * 8


def test_threads_get_their_own_results():
    x = Slot(vector(8))
    double = runner([program(DOUBLE, FLOATS)], [x], [x], [Slot(x.type)])
    inputs = torch.randn(12, 8)
    with ThreadPoolExecutor(3) as threads:
        outputs = [out for (out,) in threads.map(double, inputs)]
    assert torch.equal(torch.stack(outputs), 2 * inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_matches_torch_at_special_values(dtype):
    unary = "exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan sinh cosh"
    unary += " tanh asinh acosh atanh rint trunc rsqrt sqrt signbit"
    x = torch.tensor(SPECIAL, dtype=dtype)
    for name in unary.split():
        actual = run(f"tl.store(out + i, libdevice.{name}(tl.load(x + i)))", x, block=16)
        assert_same(actual, getattr(torch, name.replace("rint", "round"))(x).to(dtype))
    x, y = torch.cartesian_prod(x, x).T.contiguous()
    for name in ("atan2", "pow", "fmod", "copysign"):
        body = f"tl.store(out + i, libdevice.{name}(tl.load(x + i), tl.load(y + i)))"
        assert_same(run(body, x, y, block=256), getattr(torch, name)(x, y))


COMBINERS = """
@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def larger_by_branch(a, b):
    return a if a > b else b

@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d
"""


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("tl.reduce(v, 1, larger, keep_dims=True)", lambda x: x.amax(1, keepdim=True)),
        ("tl.reduce(v, 0, larger)[None, :]", lambda x: x.amax(0)),
        ("tl.reduce(v, None, larger)", lambda x: x.max()),
        ("tl.reduce(v, 0, larger_by_branch)[None, :]", lambda x: x.amax(0)),
        ("tl.associative_scan(v, 0, larger)", lambda x: x.cummax(0).values),
        ("tl.associative_scan(v, 1, larger, True)", lambda x: x.flip(1).cummax(1).values.flip(1)),
    ],
)
def test_custom_combiners(expression, reference):
    x = torch.randn(4, 4)
    body = f"j = i[:, None] * 4 + i[None, :]\nv = tl.load(x + j)\ntl.store(out + j, {expression})"
    assert torch.equal(run(body, x, block=4, prelude=COMBINERS), reference(x).expand(4, 4))


def test_combiners_see_their_operands_in_order():
    body = """
    pair = (tl.full([BLOCK], 10.0, tl.float32), tl.load(x + i))
    digits = tl.associative_scan(pair, 0, compose)[1]
    tl.store(out + i, tl.where(i == 0, tl.reduce(pair, 0, compose)[1], digits))
    """
    assert run(body, torch.arange(1.0, 5), block=4, prelude=COMBINERS).tolist() == [
        1234,
        12,
        123,
        1234,
    ]
