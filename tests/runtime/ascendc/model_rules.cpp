// Each kernel breaks a rule if `wrong` is set, and is correct otherwise.
#include "model_kernels.h"

// x, y, the workspace w and the buffers a, b and c have 256 floats. Only a starts out defined.
struct Scene {
  Scene(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, const Tiling& tiling)
      : wrong(tiling.option),
        core(GetBlockIdx()),
        x(global<float>(input)),
        y(global<float>(output)),
        w(global<float>(workspace)) {
    for (TBuf<>& buffer : buffers) pipe.InitBuffer(buffer, 1024);
    pipe.InitBuffer(in, 2, 1024);
    pipe.InitBuffer(out, 2, 1024);
    a = buffers[0].Get<float>();
    b = buffers[1].Get<float>();
    c = buffers[2].Get<float>();
    Duplicate(a, 1.0f, 256);
    PipeBarrier<PIPE_ALL>();
  }

  void emit(const LocalTensor<float>& tensor, int64_t count) {
    PipeBarrier<PIPE_ALL>();
    store(y, tensor, count);
  }

  LocalTensor<uint32_t> offsets(uint32_t bytes) {
    Duplicate(c.ReinterpretCast<uint32_t>(), bytes, 8);
    PipeBarrier<PIPE_V>();
    return c.ReinterpretCast<uint32_t>();
  }

  void flush() { DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(y); }

  bool wrong;
  int64_t core;
  GlobalTensor<float> x, y, w;
  TPipe pipe;
  TBuf<> buffers[3];
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  LocalTensor<float> a, b, c;
};

#define KERNEL(name) TYPED_KERNEL(__vector__, Scene, name)
#define MIXED_KERNEL(name) TYPED_KERNEL(__mix__(0, 1), Scene, name)

KERNEL(misaligned_operand) { Abs(b, a[wrong ? 4 : 8], 8); }
KERNEL(misaligned_copy) { load(b[wrong ? 1 : 8], x, 8); }
KERNEL(misaligned_pair) { WholeReduceMax(b[wrong ? 1 : 2], a, 64, 1, 1, 1, 8); }
KERNEL(misaligned_offset) { Gather(b, a, offsets(wrong ? 2 : 4), 0, 8); }

KERNEL(too_much_ub) {
  TBuf<> rest;
  pipe.InitBuffer(rest, 188160 - 7 * 1024 + wrong);
}
KERNEL(too_many_buffers) {
  TBuf<> more;
  for (int i = 7; i < 64 + wrong; ++i) pipe.InitBuffer(more, 32);
}
KERNEL(too_many_queue_buffers) {
  TQue<TPosition::VECIN, 1> more;
  pipe.InitBuffer(more, 6 + wrong, 32);
}
KERNEL(second_pipe) {
  if (!wrong) pipe.Destroy();
  TPipe second;
}

KERNEL(past_buffer) { Abs(b, a[8], 248 + wrong); }
KERNEL(before_buffer) { Abs(c, b[wrong ? -8 : 0], 8); }
KERNEL(strides_past_buffer) { Add(b, a, a, 64, 4, {1, 1, 1, 8, 8, 8 + wrong}); }
KERNEL(rows_round_up) { DataCopyPad(b, x, {32 + wrong, 4, 0, 0, 0}, {}); }
KERNEL(brcb_past_buffer) { Brcb(b[wrong ? 200 : 192], a, 1, {1, 8}); }
KERNEL(gather_past_buffer) { Gather(b, a, offsets(wrong ? 1024 : 1020), 0, 8); }
KERNEL(past_input) { load(b, x[250], 6 + wrong); }
KERNEL(before_output) { store(y[-wrong], a, 8); }
KERNEL(past_workspace) { DataCopyPad(w, a, {2, 32, 0, 960 + wrong, 0}); }
KERNEL(scalar_past_input) { x.GetValue(255 + wrong); }
KERNEL(write_to_input) { store(wrong ? x : y, a, 8); }

template <class T>
void add_as(const LocalTensor<float>& tensor) {
  LocalTensor<T> typed = tensor.ReinterpretCast<T>();
  Add(typed, typed, typed, 8);
}
KERNEL(bf16_add) { wrong ? add_as<bfloat16_t>(a) : add_as<half>(a); }
KERNEL(int64_add) { wrong ? add_as<int64_t>(a) : add_as<int32_t>(a); }
KERNEL(int32_order) {
  CompareScalar(b.ReinterpretCast<uint8_t>(), a.ReinterpretCast<int32_t>(), 0,
                wrong ? CMPMODE::LT : CMPMODE::EQ, 64);
}
KERNEL(bool_copy) {
  if (wrong) load(b.ReinterpretCast<bool>(), GlobalTensor<bool>(), 8);
}
KERNEL(cast_mode) {
  Cast(b.ReinterpretCast<bfloat16_t>(), a, wrong ? RoundMode::CAST_NONE : RoundMode::CAST_RINT, 8);
}
KERNEL(cast_pair) {
  if (wrong) Cast(b.ReinterpretCast<int8_t>(), a, RoundMode::CAST_RINT, 8);
  Cast(c.ReinterpretCast<int16_t>(), a, RoundMode::CAST_RINT, 8);
}

KERNEL(wide_repeat) { Add(b, a, a, 64, 255 + wrong, {1, 1, 1, 0, 0, 0}); }
KERNEL(wide_mask) { Add(b, a, a, 64 + wrong, 1, {}); }
KERNEL(wide_stride) { Add(b, a, a, 64, 1, {1, 1, 1, 8, 255 + wrong, 8}); }
KERNEL(zero_dst_stride) { Add(b, a, a, 64, 1, {!wrong, 0, 0, 8, 8, 8}); }
KERNEL(wide_block_count) { DataCopyPad(b, x, {4095 + wrong, 0, 0, 0, 0}, {}); }
KERNEL(negative_gap) { DataCopyPad(b, x, {2, 32, -wrong, 0, 0}, {}); }
KERNEL(wide_padding) { DataCopyPad(b, x, {1, 4, 0, 0, 0}, {true, 0, 8 + wrong, 0.0f}); }
KERNEL(wide_shift) {
  ShiftLeft(b.ReinterpretCast<int32_t>(), a.ReinterpretCast<int32_t>(), 32 + wrong, 8);
}
KERNEL(long_gather) {
  TBuf<> zeros, result;
  pipe.InitBuffer(zeros, 65536);
  pipe.InitBuffer(result, 65536);
  Duplicate(zeros.Get<uint32_t>(), 0u, 16384);
  PipeBarrier<PIPE_V>();
  Gather(result.Get<float>(), a, zeros.Get<uint32_t>(), 0, 16383 + wrong);
}
KERNEL(scalar_barrier) { wrong ? PipeBarrier<PIPE_S>() : PipeBarrier<PIPE_V>(); }

KERNEL(ragged_copy) { DataCopy(b, x, 8 + wrong); }
KERNEL(ragged_compare) {
  Compare(b.ReinterpretCast<uint8_t>(), a, a, CMPMODE::LT, wrong ? 72 : 64);
}
KERNEL(split_element) { DataCopyPad(b, x, {1, 4 + wrong, 0, 0, 0}, {}); }

KERNEL(partial_overlap) { Abs(a[wrong ? 8 : 0], a, 64); }
KERNEL(partial_repeat) { Add(a, a, a, 64, 1, {1, !wrong, 1, 8, 8, 8}); }
KERNEL(repeat_reads_result) {
  Add(b, wrong ? b : a, wrong ? a : b, 64, 4, {1, 1, 1, 0, wrong ? 0 : 8, wrong ? 8 : 0});
}
KERNEL(widen_in_place) {
  if (wrong) Cast(a, a.ReinterpretCast<half>(), RoundMode::CAST_NONE, 128);
  Cast(a.ReinterpretCast<half>(), a, RoundMode::CAST_NONE, 128);
}
KERNEL(brcb_in_place) { Brcb(wrong ? a : b, a, 1, {1, 8}); }
KERNEL(gather_in_place) { Gather(wrong ? a : b, a, offsets(0), 0, 8); }

KERNEL(fresh_buffer_stored) {
  Add(c, a, wrong ? b : a, 8);
  emit(c, 8);
}
KERNEL(freed_data_stored) {
  for (int tile = 0; tile < 3; ++tile) {
    LocalTensor<float> result = out.AllocTensor<float>();
    if (tile < 2 || !wrong) Abs(result, a, 8);
    emit(result, 8);
    out.FreeTensor(result);
  }
}
KERNEL(padding_reduced) {
  DataCopyPad(b, x, {1, 20, 0, 0, 0}, {true, 0, wrong ? 0 : 3, 0.0f});
  order<HardEvent::MTE2_V>();
  WholeReduceSum(c, b, 8, 1, 1, 1, 8);
}
KERNEL(padding_summed) {
  load(b, x, 70);
  order<HardEvent::MTE2_V>();
  ReduceSum(a, b, c, 70 + wrong);
}
// Five defined lanes share a mask byte with three that are not.
KERNEL(undefined_mask_bit) {
  LocalTensor<uint16_t> mask = c.ReinterpretCast<uint16_t>();
  load(b, x, 5);
  order<HardEvent::MTE2_V>();
  Compare(mask.ReinterpretCast<uint8_t>(), a, b, CMPMODE::LT, 64);
  PipeBarrier<PIPE_V>();
  Not(mask, mask, 4);
  PipeBarrier<PIPE_V>();
  Or(mask, mask, mask, 4);
  PipeBarrier<PIPE_V>();
  Select(a, mask, a, 2.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 64);
  emit(a, 5 + wrong);
}
KERNEL(undefined_choice) {
  Duplicate(c.ReinterpretCast<uint16_t>(), uint16_t(wrong ? 0xfe : 0xff), 1);
  PipeBarrier<PIPE_V>();
  Select(a, c.ReinterpretCast<uint16_t>(), a, b, SELMODE::VSEL_TENSOR_TENSOR_MODE, 8);
  emit(a, 8);
}
KERNEL(undefined_offset) { Gather(b, a, offsets(0), 0, 8 + wrong); }
KERNEL(undefined_scalar) { (wrong ? b : a).GetValue(3); }
KERNEL(unwritten_workspace) {
  store(w, a, 8 - wrong);
  order<HardEvent::MTE3_MTE2>();
  load(b, w, 8);
  emit(b, 8);
}

KERNEL(vector_after_vector) {
  Abs(b, a, 64);
  if (!wrong) PipeBarrier<PIPE_V>();
  Abs(c, b[56], 8);
}
KERNEL(vector_overwrites_source) {
  Abs(b, a, 64);
  Duplicate(a[wrong ? 56 : 64], 0.0f, 8);
}
KERNEL(interleaved_rows) {
  Abs(b, a, 8, 4, {1, 1, 2, 2});
  Abs(b[wrong ? 16 : 8], a, 8, 4, {1, 1, 2, 2});
}
KERNEL(neighbouring_results) {
  WholeReduceSum(b, a, 64, 2, 1, 1, 8);
  WholeReduceSum(b[2 - wrong], a, 64, 2, 1, 1, 8);
}
KERNEL(vector_after_load) {
  load(b, x, 8);
  wrong ? PipeBarrier<PIPE_MTE2>() : order<HardEvent::MTE2_V>();
  Abs(c, b, 8);
}
KERNEL(flag_set_too_early) {
  if (!wrong) load(b, x, 8);
  SetFlag<HardEvent::MTE2_V>(0);
  if (wrong) load(b, x, 8);
  WaitFlag<HardEvent::MTE2_V>(0);
  Abs(c, b, 8);
}
KERNEL(load_after_load) {
  load(b, x, 8);
  if (!wrong) PipeBarrier<PIPE_MTE2>();
  load(b, x, 8);
}
KERNEL(store_skips_queue) {
  LocalTensor<float> result = out.AllocTensor<float>();
  Abs(result, a, 8);
  if (!wrong) {
    out.EnQue(result);
    result = out.DeQue<float>();
  }
  store(y, result, 8);
  out.FreeTensor(result);
}
KERNEL(scalar_after_vector) {
  Abs(b, a, 8);
  if (!wrong) order<HardEvent::V_S>();
  b.GetValue(0);
}
KERNEL(vector_after_scalar) {
  a.SetValue(0, 2.0f);
  if (!wrong) order<HardEvent::S_V>();
  Abs(b, a, 8);
}
KERNEL(index_after_vector) {
  Abs(b, a, 64);
  wrong ? PipeBarrier<PIPE_V>() : order<HardEvent::V_S>();
  CreateVecIndex(a, 0.0f, 64);
}
KERNEL(load_after_store) {
  store(y, a, 8);
  order<HardEvent::MTE3_V>();
  if (!wrong) order<HardEvent::V_MTE2>();
  load(b, y, 8);
}
KERNEL(store_after_load) {
  load(b, y, 8);
  if (!wrong) order<HardEvent::MTE2_MTE3>();
  store(y[7], a, 8);
}

KERNEL(wait_without_set) {
  SetFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(wrong);
}
KERNEL(set_twice) {
  SetFlag<HardEvent::V_S>(0);
  SetFlag<HardEvent::V_S>(!wrong);
  WaitFlag<HardEvent::V_S>(0);
  WaitFlag<HardEvent::V_S>(!wrong);
}
KERNEL(flag_left_set) {
  SetFlag<HardEvent::V_S>(0);
  if (!wrong) WaitFlag<HardEvent::V_S>(0);
}
KERNEL(flag_of_a_queue) {
  LocalTensor<float> tile = in.AllocTensor<float>();
  in.FreeTensor(tile);
  TEventID id = wrong ? 0 : pipe.AllocEventID<HardEvent::V_MTE2>();
  SetFlag<HardEvent::V_MTE2>(id);
  WaitFlag<HardEvent::V_MTE2>(id);
  pipe.ReleaseEventID<HardEvent::V_MTE2>(id);
}
KERNEL(system_flag) {
  SetFlag<HardEvent::V_S>(5 + wrong);
  WaitFlag<HardEvent::V_S>(5 + wrong);
}

KERNEL(no_free_buffer) {
  LocalTensor<float> tiles[3];
  for (int i = 0; i < 2 + wrong; ++i) tiles[i] = in.AllocTensor<float>();
  for (int i = 0; i < 2; ++i) in.FreeTensor(tiles[i]);
}
KERNEL(past_depth) {
  for (int i = 0; i < 1 + wrong; ++i) in.EnQue(in.AllocTensor<float>());
  LocalTensor<float> tile = in.DeQue<float>();
  in.FreeTensor(tile);
}
KERNEL(empty_queue) {
  if (!wrong) in.EnQue(in.AllocTensor<float>());
  LocalTensor<float> tile = in.DeQue<float>();
  in.FreeTensor(tile);
}
KERNEL(double_free) {
  LocalTensor<float> tile = in.AllocTensor<float>();
  for (int i = 0; i < 1 + wrong; ++i) in.FreeTensor(tile);
}
KERNEL(use_after_free) {
  LocalTensor<float> tiles[3];
  for (int i = 0; i < 3; ++i) {
    tiles[i] = in.AllocTensor<float>();
    load(tiles[wrong && i == 2 ? 0 : i], x, 8);
    order<HardEvent::MTE2_V>();
    in.FreeTensor(tiles[i]);
  }
}
KERNEL(use_while_queued) {
  LocalTensor<float> tile = in.AllocTensor<float>();
  in.EnQue(tile);
  if (!wrong) tile = in.DeQue<float>();
  Abs(b, tile, 8);
  in.FreeTensor(tile);
}
KERNEL(use_after_pipe) {
  pipe.Destroy();
  TPipe second;
  second.InitBuffer(buffers[0], 32);
  Duplicate(wrong ? a : buffers[0].Get<float>(), 0.0f, 8);
}
KERNEL(unassigned_tensor) { Abs(wrong ? LocalTensor<float>() : b, a, 8); }
KERNEL(other_queue) {
  LocalTensor<float> tile = in.AllocTensor<float>();
  wrong ? out.FreeTensor(tile) : in.FreeTensor(tile);
}
KERNEL(leak) {
  LocalTensor<float> tile = in.AllocTensor<float>();
  if (!wrong) in.FreeTensor(tile);
}

KERNEL(atomic_left_on) {
  SetAtomicAdd<float>();
  if (!wrong) SetAtomicNone();
}
KERNEL(counter_left_on) {
  SetMaskCount();
  Abs(b, a, 200, 1, {});
  if (!wrong) SetMaskNorm();
  emit(b, 200);
}

KERNEL(cores_write_alike) { store(y[core * 5], a, 5 + wrong); }
KERNEL(core_reads_a_write) { core ? load(b, y[8 - wrong], 8) : store(y, a, 8); }
KERNEL(core_overwrites_a_read) {
  load(b, y[wrong ? 0 : core * 8], 8);
  PipeBarrier<PIPE_ALL>();
  if (core) store(y[wrong ? 0 : 8], a, 8);
}
KERNEL(one_core_not_atomic) {
  if (!wrong || !core) SetAtomicAdd<float>();
  store(y, a, 8);
  SetAtomicNone();
}
KERNEL(unflushed_scalar) {
  y.SetValue(0, 1.0f);
  if (!wrong) flush();
}
KERNEL(cores_share_a_line) {
  y.SetValue(core * (16 - wrong), 1.0f);
  flush();
}
KERNEL(stale_line) {
  y.GetValue(0);
  store(y[8], a, 8);
  order<HardEvent::MTE3_S>();
  if (!wrong) flush();
  y.GetValue(8);
}
MIXED_KERNEL(unflushed_at_sync) {
  y.SetValue(0, 1.0f);
  if (!wrong) flush();
  SyncAll();
  flush();
}
MIXED_KERNEL(stale_after_sync) {
  y.GetValue(0);
  SyncAll();
  if (!wrong) flush();
  y.GetValue(0);
}
MIXED_KERNEL(cores_exchange) {
  store(w[core * 8], a, 8);
  wrong ? PipeBarrier<PIPE_ALL>() : SyncAll();
  load(b, w[8 - core * 8], 8);
  order<HardEvent::MTE2_MTE3>();
  if (!wrong) store(y[core * 8], b, 8);
}

KERNEL(vector_sync_all) {
  if (wrong) SyncAll();
}
MIXED_KERNEL(first_core_skips_sync) {
  if (core || !wrong) SyncAll();
}
MIXED_KERNEL(cores_skip_second_sync) {
  SyncAll();
  if (!core || !wrong) SyncAll();
}

KERNEL(trap) {
  if (wrong) Trap();
}

KERNEL(fail_with_open_buffer) {
  in.AllocTensor<float>();
  MFUSION_FAIL(4);
}
KERNEL(shift_rows) {
  load(b, x[core * 8 + 8], 8);
  order<HardEvent::MTE2_MTE3>();
  store(y[core * 8], b, 8);
}
