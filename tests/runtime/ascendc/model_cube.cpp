// Each kernel breaks a rule of the cube if `wrong` is set, and is correct otherwise.
#include "model_kernels.h"

// x, y and the workspace w are 16 x 16 floats.
struct Memory {
  Memory(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, const Tiling& tiling)
      : wrong(tiling.option),
        x(global<float>(input)),
        y(global<float>(output)),
        w(global<float>(workspace)) {}

  bool wrong;
  GlobalTensor<float> x, y, w;
  TPipe pipe;
};

// The steps of y = x @ x.T. Each buffer holds one such matrix.
struct Product : Memory {
  Product(GM_ADDR input, GM_ADDR output, GM_ADDR workspace, const Tiling& tiling)
      : Memory(input, output, workspace, tiling) {
    if ASCEND_IS_AIV
      return;
    l1 = take(l1_queue);
    a = take(a_queue);
    b = take(b_queue);
    c = take(c_queue);
    copy.ndNum = copy.dstNzNStride = 1;
    copy.nValue = copy.dValue = copy.srcDValue = copy.dstNzC0Stride = 16;
    fractals.repeatTimes = 2;
    fractals.srcStride = 1;
    sizes.m = sizes.n = sizes.k = 16;
    out.mSize = out.nSize = out.srcStride = out.dstStride = 16;
  }
  ~Product() {
    if ASCEND_IS_AIV
      return;
    l1_queue.FreeTensor(l1);
    a_queue.FreeTensor(a);
    b_queue.FreeTensor(b);
    c_queue.FreeTensor(c);
  }

  template <class Queue>
  LocalTensor<float> take(Queue& queue) {
    pipe.InitBuffer(queue, 1, 1024);
    return queue.template AllocTensor<float>();
  }
  void fetch() {
    DataCopy(l1, x, copy);
    order<HardEvent::MTE2_MTE1>();
  }
  void prepare() {
    fetch();
    LoadData(a, l1, fractals);
    LoadData(b, l1, fractals);
    order<HardEvent::MTE1_M>();
  }
  void multiply() {
    prepare();
    Mmad(c, a, b, sizes);
    order<HardEvent::M_FIX>();
  }
  void put(const GlobalTensor<float>& to) {
    multiply();
    Fixpipe(to, c, out);
  }
  // On a vector core: its half of the workspace goes to y.
  void pass_on() {
    TBuf<> buffer;
    pipe.InitBuffer(buffer, 512);
    load(buffer.Get<float>(), w[GetBlockIdx() % 2 * 128], 128);
    order<HardEvent::MTE2_MTE3>();
    store(y[GetBlockIdx() % 2 * 128], buffer.Get<float>(), 128);
  }

  TQue<TPosition::A1, 1> l1_queue;
  TQue<TPosition::A2, 1> a_queue;
  TQue<TPosition::B2, 1> b_queue;
  TQue<TPosition::CO1, 1> c_queue;
  LocalTensor<float> l1, a, b, c;
  Nd2NzParams copy;
  LoadData2DParams fractals;
  MmadParams sizes;
  FixpipeParamsV220 out;
};

template <TPosition position>
void reserve(TPipe& pipe, int64_t bytes) {
  TQue<position, 1> queue;
  pipe.InitBuffer(queue, 1, bytes);
}

#define CUBE(name) TYPED_KERNEL(__cube__, Product, name)
#define EMPTY_CUBE(name) TYPED_KERNEL(__cube__, Memory, name)
#define MIXED(name) TYPED_KERNEL(__mix__(1, 2), Product, name)

EMPTY_CUBE(too_much_l1) { reserve<TPosition::B1>(pipe, (512 << 10) - 256 + wrong); }
EMPTY_CUBE(too_much_l0a) { reserve<TPosition::A2>(pipe, (64 << 10) + wrong); }
EMPTY_CUBE(too_much_l0b) { reserve<TPosition::B2>(pipe, (64 << 10) + wrong); }
EMPTY_CUBE(too_much_l0c) { reserve<TPosition::CO1>(pipe, (128 << 10) + wrong); }
EMPTY_CUBE(too_much_bias) { reserve<TPosition::C2>(pipe, 1024 + wrong); }

CUBE(misaligned_l1) {
  copy.nValue = 8;
  DataCopy(l1[wrong ? 4 : 8], x, copy);
}
CUBE(misaligned_l0) {
  fractals.repeatTimes = 1;
  LoadData(a[wrong ? 64 : 128], l1, fractals);
}
CUBE(misaligned_buffer) {
  reserve<TPosition::CO1>(pipe, wrong ? 512 : 1024);
  TQue<TPosition::CO1, 1> queue;
  auto sums = take(queue);
  Mmad(sums, a, b, sizes);
  queue.FreeTensor(sums);
}

CUBE(fractals_past_buffer) {
  fractals.dstGap = wrong;
  prepare();
}
CUBE(product_past_buffer) {
  sizes.n += wrong;
  multiply();
}
CUBE(rows_past_output) {
  out.dstStride += wrong;
  put(y);
}

CUBE(long_pitch) {
  copy.nValue = 1;
  copy.srcDValue = 65535 + wrong;
  fetch();
}
CUBE(many_fractals) {
  fractals.repeatTimes = wrong ? 256 : 2;
  prepare();
}
CUBE(deep_product) {
  sizes.k = wrong ? 4096 : 16;
  multiply();
}
CUBE(one_row) {
  sizes.m = 2 - wrong;
  multiply();
}
CUBE(ragged_strip) {
  out.nSize -= wrong;
  put(y);
}

CUBE(sums_in_half) {
  auto x = a.ReinterpretCast<half>(), w = b.ReinterpretCast<half>();
  wrong ? Mmad(c.ReinterpretCast<half>(), x, w, sizes) : Mmad(c, x, w, sizes);
}
CUBE(narrowing_unasked) {
  multiply();
  out.quantPre = wrong ? NoQuant : F322F16;
  Fixpipe(global<half>((GM_ADDR)y.place.base), c, out);
}

CUBE(columns_overlap) {
  copy.dstNzC0Stride -= wrong;
  fetch();
}
CUBE(squares_overlap) {
  LoadData2dTransposeParams squares;
  squares.repeatTimes = 1 + wrong;
  LoadDataWithTranspose(a, l1, squares);
}
CUBE(rows_overlap) {
  out.dstStride -= wrong;
  put(y);
}

CUBE(missing_depth) {
  copy.dValue = wrong ? 8 : 9;  // a row is padded with zeros, but only to 32 bytes
  put(y);
}
CUBE(sums_never_started) {
  sizes.cmatrixInitVal = !wrong;
  put(y);
}
MIXED(padding_passed_on) {
  sizes.n -= wrong;
  if ASCEND_IS_AIC
    put(w);
  SyncAll<false>();
  if ASCEND_IS_AIV
    pass_on();
}

CUBE(load_before_copy) {
  wrong ? DataCopy(l1, x, copy) : fetch();
  LoadData(a, l1, fractals);
}
CUBE(product_before_load) {
  wrong ? LoadData(a, l1, fractals) : prepare();
  Mmad(c, a, b, sizes);
}
CUBE(small_products_in_a_row) {
  multiply();
  if (!wrong) PipeBarrier<PIPE_M>();
  Mmad(c, a, b, sizes);
}
CUBE(product_over_unread_sums) {
  put(y);
  PipeBarrier<PIPE_M>();
  if (!wrong) order<HardEvent::FIX_M>();
  Mmad(c, a, b, sizes);
}

CUBE(factors_swapped) { wrong ? Mmad(c, b, a, sizes) : Mmad(c, a, b, sizes); }
CUBE(vector_call_on_cube) {
  if (wrong) Abs(a, b, 8);
}
MIXED(l1_on_vector_core) {
  if (wrong || ASCEND_IS_AIC) reserve<TPosition::B1>(pipe, 32);
}

MIXED(read_before_flag) {
  if ASCEND_IS_AIC {
    put(w);
    return CrossCoreSetFlag<2, PIPE_FIX>(0);
  }
  if (wrong) pass_on();
  CrossCoreWaitFlag(0);
  if (!wrong) pass_on();
}
MIXED(flag_on_wrong_pipe) {
  if ASCEND_IS_AIC {
    put(w);
    return wrong ? CrossCoreSetFlag<2, PIPE_M>(0) : CrossCoreSetFlag<2, PIPE_FIX>(0);
  }
  CrossCoreWaitFlag(0);
  pass_on();
}
MIXED(slot_handed_back_early) {
  if ASCEND_IS_AIC {
    put(w);
    CrossCoreSetFlag<2, PIPE_FIX>(0);
    CrossCoreWaitFlag(1);
    return Fixpipe(w, c, out);
  }
  const bool is_early = wrong && GetBlockIdx() == 1;
  CrossCoreWaitFlag(0);
  if (!is_early) pass_on();
  CrossCoreSetFlag<2, PIPE_MTE2>(1);
  if (is_early) pass_on();
}

MIXED(one_vector_core_sets) {
  if ASCEND_IS_AIC
    return CrossCoreWaitFlag(0);
  if (!wrong || GetBlockIdx() == 0) CrossCoreSetFlag<2, PIPE_MTE3>(0);
}
MIXED(both_sides_wait_first) {
  const bool waits_first = wrong || ASCEND_IS_AIC;
  if (waits_first) CrossCoreWaitFlag(0);
  CrossCoreSetFlag<2, PIPE_MTE2>(0);
  if (!waits_first) CrossCoreWaitFlag(0);
}
MIXED(too_many_pending) {
  for (int i = 0; i < 15 + wrong; ++i)
    ASCEND_IS_AIC ? CrossCoreSetFlag<2, PIPE_FIX>(0) : CrossCoreWaitFlag(0);
}
MIXED(cross_flag_left_set) {
  if ASCEND_IS_AIC
    return CrossCoreSetFlag<2, PIPE_FIX>(3);
  if (!wrong) CrossCoreWaitFlag(3);
}
MIXED(flag_of_sync_all) {
  ASCEND_IS_AIC ? CrossCoreSetFlag<2, PIPE_FIX>(10 + wrong) : CrossCoreWaitFlag(10);
}
CUBE(flag_without_vector_cores) {
  if (wrong) CrossCoreSetFlag<2, PIPE_FIX>(0);
}

MIXED(cube_skips_sync) {
  if (!wrong || ASCEND_IS_AIV) SyncAll<false>();
}
MIXED(sync_of_vectors_only) { wrong ? SyncAll() : SyncAll<false>(); }
