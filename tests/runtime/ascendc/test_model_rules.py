"""Each rule of the host model catches a wrong kernel, and lets its corrected twin pass."""

import subprocess

import pytest
import torch

from mfusion_backend.errors import UserError
from mfusion_backend.runtime.ascendc import model
from tests.runtime.ascendc.model_runs import Refused, kernels, run

MISTAKES = {
    "alignment": {
        "misaligned_operand": "Abs .* src0 starts at byte 16",
        "misaligned_copy": "DataCopyPad .* dst starts at byte 4",
        "misaligned_pair": "WholeReduceMax .* not a multiple of 8",
        "misaligned_offset": "Gather .* within an element",
    },
    "capacity": {
        "too_much_ub": "188192 bytes of UB",
        "too_many_buffers": "65 buffers",
        "too_many_queue_buffers": "9 queue buffers",
        "second_pipe": "another TPipe",
    },
    "bounds": {
        "past_buffer": "996 bytes from byte 32 of a buffer of 1024",
        "before_buffer": "from byte -32",
        "strides_past_buffer": "src1 takes 1120 bytes",
        "rows_round_up": "dst takes 1056 bytes",
        "brcb_past_buffer": "Brcb .* dst takes 256 bytes",
        "gather_past_buffer": "Gather .* src takes 1028 bytes",
        "past_input": "28 bytes from byte 1000 of input 0",
        "before_output": "byte -4 of output 0",
        "past_workspace": "1025 bytes from byte 0 of workspace",
        "scalar_past_input": "GetValue .* byte 1024 of input 0",
        "write_to_input": "writes to input 0",
    },
    "dtype": {
        "bf16_add": "Add .* bfloat16_t",
        "int64_add": "Add .* int64_t",
        "int32_order": "EQ only",
        "bool_copy": "DataCopyPad .* bool",
        "cast_mode": "float to bfloat16_t with CAST_NONE",
        "cast_pair": "float to int8_t",
    },
    "field range": {
        "wide_repeat": "repeatTime is 256",
        "wide_mask": "mask is 65",
        "wide_stride": "src0RepStride is 256",
        "zero_dst_stride": "dstBlkStride is 0",
        "wide_block_count": "blockCount is 4096",
        "negative_gap": "srcStride is -1",
        "wide_padding": "rightPadding is 9",
        "wide_shift": "shift is 33",
        "long_gather": "count is 16384",
        "scalar_barrier": "PIPE_S",
    },
    "length": {
        "ragged_copy": "36 bytes",
        "ragged_compare": "count is 72",
        "split_element": "blockLen is 5",
    },
    "overlap": {
        "partial_overlap": "Abs .* overlaps src0",
        "partial_repeat": "overlaps src0 at 0 in part",
        "repeat_reads_result": "a later repeat reads",
        "widen_in_place": "Cast",
        "brcb_in_place": "Brcb",
        "gather_in_place": "Gather",
    },
    "undefined data": {
        "fresh_buffer_stored": "DataCopyPad .* at byte 0",
        "freed_data_stored": "DataCopyPad .* at byte 0",
        "padding_reduced": "WholeReduceSum .* at byte 20",
        "padding_summed": "ReduceSum",
        "undefined_mask_bit": "DataCopyPad .* at byte 20",
        "undefined_choice": "DataCopyPad .* at byte 0",
        "undefined_offset": "srcOffset is undefined at byte 32",
        "undefined_scalar": "GetValue",
        "unwritten_workspace": "DataCopyPad .* at byte 28",
    },
    "hazard": {
        "vector_after_vector": "reads UB byte 1248, which Abs wrote, with no V_V",
        "vector_overwrites_source": "Duplicate .* which Abs read",
        "interleaved_rows": "writes UB byte 1088",
        "neighbouring_results": "writes UB byte 1028",
        "vector_after_load": "MTE2_V",
        "flag_set_too_early": "MTE2_V",
        "load_after_load": "MTE2_MTE2",
        "store_skips_queue": "V_MTE3",
        "scalar_after_vector": "V_S",
        "vector_after_scalar": "S_V",
        "index_after_vector": "CreateVecIndex .* V_S",
        "load_after_store": "reads GM byte 0.* MTE3_MTE2",
        "store_after_load": "writes GM byte 28.* MTE2_MTE3",
    },
    "flags": {
        "wait_without_set": "flag 1 of V_S is not set",
        "set_twice": "set twice",
        "flag_left_set": "left set",
        "flag_of_a_queue": "flag 0 of V_MTE2 is set twice",
        "system_flag": "flag 6 .* system",
    },
    "queue": {
        "no_free_buffer": "AllocTensor",
        "past_depth": "EnQue .* depth of 1",
        "empty_queue": "DeQue .* empty",
        "double_free": "FreeTensor .* freed",
        "use_after_free": "DataCopyPad .* freed",
        "use_while_queued": "between EnQue and DeQue",
        "use_after_pipe": "Duplicate .* freed",
        "unassigned_tensor": "dst has no buffer",
        "other_queue": "another queue",
        "leak": "never freed",
    },
    "mode": {"atomic_left_on": "atomic mode", "counter_left_on": "counter mode"},
    "race": {
        "cores_write_alike": "on core 1: it writes GM byte 20, which DataCopyPad on core 0 wrote",
        "core_reads_a_write": "reads GM byte 28",
        "core_overwrites_a_read": "on core 0 read",
        "one_core_not_atomic": "on core 0 wrote",
        "cores_share_a_line": "same 64-byte line",
        "cores_exchange": "on core 0 read",
        "unflushed_scalar": "end .* not flushed",
        "unflushed_at_sync": "SyncAll .* not flushed",
        "stale_after_sync": "older than .* SyncAll",
        "stale_line": "older than a copy",
    },
    "SyncAll": {
        "vector_sync_all": "__vector__",
        "first_core_skips_sync": "without reaching it",
        "cores_skip_second_sync": "without reaching it",
    },
    "trap": {"trap": "Trap"},
}


def run_rule(name, **options):
    return run(kernels("model_rules.cpp")[name], torch.ones(256), torch.zeros(256), **options)


@pytest.mark.parametrize(
    ("rule", "name"), [(rule, name) for rule, names in MISTAKES.items() for name in names]
)
def test_mistake_is_caught(rule, name):
    blocks = 2 if "core" in name else 1
    with pytest.raises(Refused, match=f"^{rule}: .*{MISTAKES[rule][name]}"):
        run_rule(name, blocks=blocks, option=True)
    assert run_rule(name, blocks=blocks, option=False) == 0


def test_sync_all_needs_a_core_for_each_block():
    assert run_rule("first_core_skips_sync", blocks=4, cores=4) == 0
    with pytest.raises(Refused, match="5 blocks cannot all wait on 4 cores"):
        run_rule("first_core_skips_sync", blocks=5, cores=4)


@pytest.mark.parametrize("blocks", [0, 65536])
def test_block_count_is_in_range(blocks):
    with pytest.raises(Refused, match=f"number of blocks is {blocks}"):
        run_rule("trap", blocks=blocks)


def test_failure_ends_the_run_without_leak_checks():
    assert run_rule("fail_with_open_buffer") == 5


def test_update_in_place_is_checked_for_races():
    launch, x = kernels("model_rules.cpp").shift_rows, torch.arange(256.0)
    assert run(launch, x, torch.empty(256), blocks=2) == 0
    assert run(launch, x, x[8:], blocks=2) == 0
    with pytest.raises(Refused, match=r"^race"):
        run(launch, x, x, blocks=2)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("x = x * 0.5f + ToFloat(b);", None),
        ("double y = x;", "double"),
        ("x = x * 0.1;", "double"),
        ("b = b + b;", "bfloat16_t"),
    ],
)
def test_scalar_unit_has_no_double_or_bf16(tmp_path, body, complaint):
    source = tmp_path / "kernel.cpp"
    source.write_text(
        '#include "kernel_operator.h"\nusing namespace AscendC;\n'
        f"__aicore__ inline void step(float& x, bfloat16_t& b) {{ {body} }}\n"
    )
    command = model.compile_command(source, tmp_path / "kernel.so")
    result = subprocess.run(command, capture_output=True, text=True)
    assert bool(result.returncode) == bool(complaint)
    assert (complaint or "") in result.stderr


def test_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match="no-such-compiler was not found"):
        model.compile_command(tmp_path / "kernel.cpp", tmp_path / "kernel.so")


def test_version_follows_the_flags(monkeypatch):
    before = model.version()
    monkeypatch.setenv("CXXFLAGS", "-DOTHER")
    assert model.version() != before
