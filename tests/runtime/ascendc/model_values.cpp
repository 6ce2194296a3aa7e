// Kernels that show what the model's instructions compute.
#include "model_kernels.h"

// Loads all of x, `count` bytes, into one buffer, and stores the results from another.
struct Lanes {
  Lanes(GM_ADDR x, GM_ADDR output, GM_ADDR, const Tiling& tiling)
      : option(tiling.option), bytes(tiling.count), y(output) {
    pipe.InitBuffer(source, bytes);
    pipe.InitBuffer(result, 4 * bytes);
    load(in<uint8_t>(), global<uint8_t>(x), bytes);
    PipeBarrier<PIPE_ALL>();
  }

  template <class T>
  LocalTensor<T> in() {
    return source.Get<T>();
  }
  template <class T>
  LocalTensor<T> out() {
    return result.Get<T>();
  }
  template <class T>
  void emit(int64_t count) {
    PipeBarrier<PIPE_ALL>();
    store(global<T>(y), out<T>(), count);
  }

  template <class From, class To>
  void cast() {
    Cast(out<To>(), in<From>(), static_cast<RoundMode>(option), bytes / sizeof(From));
    emit<To>(bytes / sizeof(From));
  }

  // The first half of x is a, and the second b.
  template <class T>
  void arithmetic() {
    int64_t n = bytes / sizeof(T) / 2;
    LocalTensor<T> a = in<T>(), b = a[n], r = out<T>();
    Add(r, a, b, n);
    Sub(r[n], a, b, n);
    Mul(r[2 * n], a, b, n);
    Max(r[3 * n], a, b, n);
    Min(r[4 * n], a, b, n);
    Adds(r[5 * n], a, T(3), n);
    Muls(r[6 * n], a, T(3), n);
    Maxs(r[7 * n], a, T(3), n);
    emit<T>(8 * n);
  }

  template <class T>
  void shift() {
    int64_t n = bytes / sizeof(T);
    ShiftLeft(out<T>(), in<T>(), T(option), n);
    ShiftRight(out<T>()[n], in<T>(), T(option), n);
    emit<T>(2 * n);
  }

  // Transposes 16 rows of `option` blocks.
  template <class T>
  void transpose() {
    constexpr int64_t kLanes = 32 / sizeof(T);
    LocalTensor<T> dst[16], src[16];
    for (int i = 0; i < 16; ++i) {
      src[i] = in<T>()[i * option * kLanes];
      dst[i] = out<T>()[i * kLanes];
    }
    bool several = option > 1;
    TransDataTo5HD(dst, src, {false, false, option, several ? 16 : 0, several});
    emit<T>(bytes / sizeof(T));
  }

  int64_t option, bytes;
  GM_ADDR y;
  TPipe pipe;
  TBuf<> source, result;
};

#define KERNEL(name) TYPED_KERNEL(__vector__, Lanes, name)

KERNEL(float32_to_float16) { cast<float, half>(); }
KERNEL(float32_to_bfloat16) { cast<float, bfloat16_t>(); }
KERNEL(float32_to_float32) { cast<float, float>(); }
KERNEL(float32_to_int32) { cast<float, int32_t>(); }
KERNEL(float32_to_int64) { cast<float, int64_t>(); }
KERNEL(float16_to_float32) { cast<half, float>(); }
KERNEL(float16_to_uint8) { cast<half, uint8_t>(); }
KERNEL(bfloat16_to_float32) { cast<bfloat16_t, float>(); }
KERNEL(int32_to_int16) { cast<int32_t, int16_t>(); }
KERNEL(int64_to_int32) { cast<int64_t, int32_t>(); }
KERNEL(int64_to_float32) { cast<int64_t, float>(); }

KERNEL(arithmetic_float32) { arithmetic<float>(); }
KERNEL(arithmetic_float16) { arithmetic<half>(); }
KERNEL(arithmetic_int32) { arithmetic<int32_t>(); }
KERNEL(arithmetic_int16) { arithmetic<int16_t>(); }
KERNEL(shift_signed) { shift<int32_t>(); }
KERNEL(shift_unsigned) { shift<uint32_t>(); }
KERNEL(transpose_float32) { transpose<float>(); }
KERNEL(transpose_float16) { transpose<half>(); }

KERNEL(functions) {
  int64_t n = bytes / 4;
  LocalTensor<float> a = in<float>(), r = out<float>();
  Exp(r, a, n);
  Ln(r[n], a, n);
  Sqrt(r[2 * n], a, n);
  Abs(r[3 * n], a, n);
  emit<float>(4 * n);
}

KERNEL(reciprocals) {
  int64_t n = bytes / 4;
  Reciprocal(out<float>(), in<float>(), n);
  Rsqrt(out<float>()[n], in<float>(), n);
  emit<float>(2 * n);
}

KERNEL(choose) {
  int64_t n = bytes / 8;
  LocalTensor<float> a = in<float>(), r = out<float>();
  LocalTensor<uint8_t> mask = out<uint8_t>()[bytes];
  Compare(mask, a, a[n], static_cast<CMPMODE>(option), n);
  Duplicate(r, 1.0f, n);
  PipeBarrier<PIPE_V>();
  Select(r, mask, r, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, n);
  emit<float>(n);
}

// Eight rows of 40, of which `option` lanes count.
KERNEL(reduce_rows) {
  LocalTensor<float> a = in<float>(), r = out<float>();
  WholeReduceSum(r, a, option, 8, 1, 1, 5);
  WholeReduceMin(r[8], a, option, 8, 1, 1, 5, ReduceOrder::ORDER_ONLY_VALUE);
  WholeReduceMax(r[16], a, option, 8, 1, 1, 5);
  emit<float>(32);
}

// Divides each of eight rows of 40 by an element of the first.
KERNEL(scale_rows) {
  LocalTensor<float> a = in<float>(), r = out<float>();
  Brcb(r[320], a, 1, {1, 8});
  PipeBarrier<PIPE_V>();
  Div(r, a, r[320], 40, 8, {1, 1, 0, 5, 5, 1});
  emit<float>(320);
}

KERNEL(reverse) {
  int64_t n = bytes / 4;
  LocalTensor<int32_t> offsets = out<int32_t>()[n];
  CreateVecIndex(offsets, int32_t(1 - n), n);
  PipeBarrier<PIPE_V>();
  Muls(offsets, offsets, -4, n);
  PipeBarrier<PIPE_V>();
  Gather(out<float>(), in<float>(), offsets.ReinterpretCast<uint32_t>(), 0, n);
  emit<float>(n);
}

struct Stream {
  Stream(GM_ADDR input, GM_ADDR output, GM_ADDR, const Tiling& tiling)
      : x(global<float>(input)),
        y(global<float>(output)),
        buffers(tiling.option),
        count(tiling.count) {}

  GlobalTensor<float> x, y;
  int64_t buffers, count;
};

// Adds twice x to y, in tiles of 1000 that the cores take in turn.
TYPED_KERNEL(__vector__, Stream, accumulate) {
  constexpr int64_t kTile = 1000;
  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  pipe.InitBuffer(in, buffers, kTile * 4);
  pipe.InitBuffer(out, buffers, kTile * 4);
  SetAtomicAdd<float>();
  for (int64_t start = GetBlockIdx() * kTile; start < count; start += GetBlockNum() * kTile) {
    int64_t n = count - start < kTile ? count - start : kTile;
    LocalTensor<float> tile = in.AllocTensor<float>();
    load(tile, x[start], n);
    in.EnQue(tile);
    tile = in.DeQue<float>();
    LocalTensor<float> result = out.AllocTensor<float>();
    Muls(result, tile, 2.0f, n);
    in.FreeTensor(tile);
    out.EnQue(result);
    result = out.DeQue<float>();
    store(y[start], result, n);
    out.FreeTensor(result);
  }
  SetAtomicNone();
}
