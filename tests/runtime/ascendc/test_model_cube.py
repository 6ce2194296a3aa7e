"""The host model's rules for the cube, and for the flags between cores."""

import pytest
import torch

from tests.runtime.ascendc.model_runs import Refused, kernels, run

MISTAKES = {
    "too_much_l1": "capacity: .* of L1",
    "too_much_l0a": "capacity: .* of L0A",
    "too_much_l0b": "capacity: .* of L0B",
    "too_much_l0c": "capacity: .* of L0C",
    "too_much_bias": "capacity: .* of the bias table",
    "misaligned_l1": "alignment: DataCopy .* multiple of 32",
    "misaligned_l0": "alignment: LoadData .* multiple of 512",
    "misaligned_buffer": "alignment: Mmad .* multiple of 1024",
    "fractals_past_buffer": "bounds: LoadData .* 1536 bytes",
    "product_past_buffer": "bounds: Mmad .* filter takes 2048 bytes",
    "rows_past_output": "bounds: Fixpipe .* of output 0",
    "long_pitch": "field range: .* srcDValue is 65536",
    "many_fractals": "field range: .* repeatTimes is 256",
    "deep_product": "field range: .* k is 4096",
    "one_row": "field range: .* m of 1",
    "ragged_strip": "length: .* nSize is 15",
    "sums_in_half": "dtype: Mmad .* half",
    "narrowing_unasked": "dtype: .* float into half",
    "columns_overlap": "overlap: DataCopy",
    "squares_overlap": "overlap: LoadDataWithTranspose",
    "rows_overlap": "overlap: Fixpipe",
    "missing_depth": "undefined data: Fixpipe",
    "sums_never_started": "undefined data: Fixpipe",
    "padding_passed_on": "undefined data: DataCopyPad",
    "load_before_copy": "hazard: .* MTE2_MTE1",
    "product_before_load": "hazard: .* MTE1_M ",
    "small_products_in_a_row": "hazard: .* M_M",
    "product_over_unread_sums": "hazard: .* FIX_M",
    "factors_swapped": "queue: .* fm is in L0B",
    "vector_call_on_cube": "mode: .* cube core has no pipe V",
    "l1_on_vector_core": "mode: .* vector core has no L1",
    "read_before_flag": "(race|undefined data): DataCopyPad",
    "flag_on_wrong_pipe": "race: .* which Fixpipe on core 2 wrote",
    "slot_handed_back_early": "race: Fixpipe .* on core 1 read",
    "one_vector_core_sets": "flags: .* on core 2: .* never ends",
    "both_sides_wait_first": "flags: .* never ends",
    "too_many_pending": "flags: .* more than 15 times",
    "cross_flag_left_set": "flags: flag 3 .* left set",
    "flag_of_sync_all": "flags: .* 11 is kept for SyncAll",
    "flag_without_vector_cores": "flags: .* only a __mix__",
    "cube_skips_sync": "SyncAll: .* without reaching it",
    "sync_of_vectors_only": "SyncAll: .* is for __mix__",
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_caught(name):
    launch = kernels("model_cube.cpp")[name]
    with pytest.raises(Refused, match=f"^{MISTAKES[name]}"):
        run(launch, torch.ones(256), torch.zeros(256), option=True)
    assert run(launch, torch.ones(256), torch.zeros(256), option=False) == 0


def test_a_product_reaches_the_vector_cores():
    x, y = torch.arange(256.0).view(16, 16), torch.zeros(16, 16)
    assert run(kernels("model_cube.cpp").read_before_flag, x, y) == 0
    assert torch.equal(y, x @ x.t())


def test_a_mixed_block_takes_two_vector_cores():
    launch = kernels("model_cube.cpp").cube_skips_sync
    assert run(launch, torch.ones(256), torch.zeros(256), blocks=2, cores=4) == 0
    with pytest.raises(Refused, match="number of blocks is 3"):
        run(launch, torch.ones(256), torch.zeros(256), blocks=3, cores=4)
