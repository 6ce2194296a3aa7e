// Multiplies one tile on a cube core. Each queue has two buffers, so that the copies into L1, the
// loads into L0, the multiplications and the copies out all overlap.
#pragma once

#include "grid.h"

namespace mfusion {

constexpr int32_t kLines = 16;         // of a fractal, each 32 bytes long
constexpr int32_t kL0Depth = 256;      // bytes of each line in L0
constexpr int32_t kL1Depth = 2 * 256;  // and in L1, for which memory is read at full speed

__aicore__ inline int32_t Pieces(int32_t size, int32_t each) { return (size + each - 1) / each; }

// A tile's rows of the left factor, or its columns of the right one: its `lines`. Memory is dense
// along the depth, or, if it is turned, across the lines. `pitch` is the other step.
template <typename T, bool IsTurned>
struct Factor {
  static constexpr int32_t kWidth = 32 / sizeof(T);  // of a fractal
  static constexpr int32_t kFractal = kLines * kWidth;
  // The chip transposes squares of this side.
  static constexpr int32_t kSide = IsTurned && sizeof(T) == 1 ? 32 : 16;
  static constexpr int32_t kSquare = kSide * kSide;

  __aicore__ inline int32_t LineFractals() const { return Pieces(lines, kSide) * kSide / kLines; }
  __aicore__ static inline int32_t DepthFractals(int32_t depth) {
    return IsTurned ? Pieces(depth, kSide) * kSide / kWidth : Pieces(depth, kWidth);
  }

  __aicore__ inline void CopyToL1(const LocalTensor<T>& l1, int64_t from, int32_t depth) const {
    if constexpr (!IsTurned) {
      CopyRows(l1, start + from, lines, depth, LineFractals() * kLines);
    } else if constexpr (sizeof(T) < 4) {
      CopyRows(l1, start + from * pitch, depth, lines, Pieces(depth, kSide) * kSide);
    } else {  // the two fractals of a square must follow each other
      for (int32_t row = 0; row < depth; row += kSide) {
        CopyRows(l1[row * LineFractals() * kLines], start + (from + row) * pitch,
                 Least(kSide, depth - row), lines, kSide);
      }
    }
  }

  // Takes `depth` from `from` on, of the `held` in L1. The steps count fractals of L0.
  __aicore__ inline void LoadToL0(const LocalTensor<T>& l0, const LocalTensor<T>& l1, int32_t held,
                                  int32_t from, int32_t depth, int32_t lineStep,
                                  int32_t depthStep) const {
    const int32_t groups = Pieces(lines, kSide);
    if constexpr (!IsTurned) {
      LoadData2DParams load;
      load.repeatTimes = Pieces(depth, kWidth);
      load.srcStride = groups;
      load.dstGap = depthStep - 1;
      for (int32_t n = 0; n < groups; ++n) {
        LoadData(l0[n * lineStep * kFractal], l1[(from / kWidth * groups + n) * kFractal], load);
      }
    } else {
      const int32_t along = sizeof(T) < 4 ? 1 : groups;
      const int32_t across = sizeof(T) < 4 ? Pieces(held, kSide) : 1;
      LoadData2dTransposeParams load;
      load.repeatTimes = Pieces(depth, kSide);
      load.srcStride = along;
      load.dstGap = depthStep * (kSide / kWidth) - 1;
      load.dstFracGap = sizeof(T) == 2 ? 0 : (sizeof(T) == 1 ? lineStep : depthStep) - 1;
      for (int32_t n = 0; n < groups; ++n) {
        LoadDataWithTranspose(l0[n * (kSide / kLines) * lineStep * kFractal],
                              l1[(from / kSide * along + n * across) * kSquare], load);
      }
    }
  }

  // A pitch that the instruction cannot hold takes a copy for each row.
  __aicore__ inline void CopyRows(const LocalTensor<T>& l1, int64_t first, int32_t rows,
                                  int32_t columns, int32_t height) const {
    const bool fits = pitch >= 1 && pitch <= UINT16_MAX;
    Nd2NzParams copy;
    copy.ndNum = 1;
    copy.nValue = fits ? rows : 1;
    copy.dValue = columns;
    copy.srcDValue = fits ? pitch : columns;
    copy.dstNzC0Stride = height;
    copy.dstNzNStride = 1;
    for (int32_t row = 0; row < rows; row += copy.nValue) {
      DataCopy(l1[row * kWidth], memory[first + row * pitch], copy);
    }
  }

  const GlobalTensor<T>& memory;
  int64_t start, pitch;
  int32_t lines;
};

class Cube {
 public:
  __aicore__ inline Cube() {
    pipe_.InitBuffer(leftL1_, 2, kCubeTile * kL1Depth);
    pipe_.InitBuffer(rightL1_, 2, kCubeTile * kL1Depth);
    pipe_.InitBuffer(biasL1_, 1, kCubeTile * sizeof(float));
    pipe_.InitBuffer(leftL0_, 2, kCubeTile * kL0Depth);
    pipe_.InitBuffer(rightL0_, 2, kCubeTile * kL0Depth);
    pipe_.InitBuffer(biasTable_, 1, kCubeTile * sizeof(float));
    pipe_.InitBuffer(sums_, 2, kCubeTile * kCubeTile * sizeof(float));
  }

  // The next product's sums start from these, one for each column.
  template <typename T>
  __aicore__ inline void StartFrom(const GlobalTensor<T>& bias, int64_t start, int32_t columns) {
    auto l1 = biasL1_.AllocTensor<T>();
    Factor<T, false>{bias, start, 1, 1}.CopyRows(l1, start, 1, columns, 1);
    l1 = Pass(biasL1_, l1);
    const auto table = biasTable_.AllocTensor<float>();
    DataCopyParams copy;
    copy.blockCount = 1;
    copy.blockLen = Pieces(columns * sizeof(T), 64);
    DataCopy(table, l1, copy);
    biasL1_.FreeTensor(l1);
    biasTable_.EnQue(table);
  }

  // Leaves the sums for `Put`.
  template <typename Sum, bool HasBias, typename T, bool IsLeftTurned, bool IsRightTurned>
  __aicore__ inline void Multiply(const Factor<T, IsLeftTurned>& left,
                                  const Factor<T, IsRightTurned>& right, int64_t depth) {
    constexpr int32_t kHeld = kL1Depth / sizeof(T), kStep = kL0Depth / sizeof(T);
    const auto sums = sums_.AllocTensor<Sum>();
    MmadParams product;
    product.m = left.lines == 1 ? kLines : left.lines;  // 1 would mean another layout
    // L0B's layout follows from n, and bytes are transposed 32 columns at a time.
    product.n = right.kSide > kLines ? right.LineFractals() * kLines : right.lines;
    product.kDirectionAlign = IsLeftTurned && sizeof(T) == 4;
    for (int64_t first = 0; first < depth; first += kHeld) {
      const int32_t held = Least(kHeld, depth - first);
      auto leftHeld = leftL1_.AllocTensor<T>(), rightHeld = rightL1_.AllocTensor<T>();
      left.CopyToL1(leftHeld, first, held);
      leftHeld = Pass(leftL1_, leftHeld);
      right.CopyToL1(rightHeld, first, held);
      rightHeld = Pass(rightL1_, rightHeld);
      for (int32_t from = 0; from < held; from += kStep) {
        product.k = Least(kStep, held - from);
        auto a = leftL0_.AllocTensor<T>(), b = rightL0_.AllocTensor<T>();
        left.LoadToL0(a, leftHeld, held, from, product.k, left.DepthFractals(product.k), 1);
        right.LoadToL0(b, rightHeld, held, from, product.k, 1, right.LineFractals());
        a = Pass(leftL0_, a);
        b = Pass(rightL0_, b);
        Accumulate<HasBias>(sums, a, b, product, first + from == 0);
        leftL0_.FreeTensor(a);
        rightL0_.FreeTensor(b);
      }
      leftL1_.FreeTensor(leftHeld);
      rightL1_.FreeTensor(rightHeld);
    }
    sums_.EnQue(sums);
  }

  // It writes whole strips of 16 columns.
  template <typename Sum, typename T>
  __aicore__ inline void Put(const GlobalTensor<T>& to, int64_t start, int64_t pitch, int32_t rows,
                             int32_t columns, QuantMode_t narrowing, bool hasRelu) {
    auto sums = sums_.DeQue<Sum>();
    FixpipeParamsV220 copy;
    copy.nSize = Pieces(columns, kLines) * kLines;
    copy.mSize = rows;
    copy.srcStride = Pieces(rows, kLines) * kLines;
    copy.dstStride = pitch;
    copy.quantPre = narrowing;
    copy.reluEn = hasRelu;
    Fixpipe(to[start], sums, copy);
    sums_.FreeTensor(sums);
  }

 private:
  template <typename Queue, typename T>
  __aicore__ static inline LocalTensor<T> Pass(Queue& queue, const LocalTensor<T>& tensor) {
    queue.EnQue(tensor);
    return queue.template DeQue<T>();
  }

  template <bool HasBias, typename Sum, typename T>
  __aicore__ inline void Accumulate(const LocalTensor<Sum>& sums, const LocalTensor<T>& a,
                                    const LocalTensor<T>& b, MmadParams product, bool isFirst) {
    // The chip orders large multiplications by itself.
    if (product.m / kLines * (product.n / kLines) < 10) PipeBarrier<PIPE_M>();
    product.cmatrixInitVal = isFirst && !HasBias;
    if constexpr (HasBias) {
      if (isFirst) {
        auto bias = biasTable_.DeQue<Sum>();
        Mmad(sums, a, b, bias, product);
        return biasTable_.FreeTensor(bias);
      }
    }
    Mmad(sums, a, b, product);
  }

  TPipe pipe_;
  TQue<TPosition::A1, 1> leftL1_;
  TQue<TPosition::B1, 1> rightL1_;
  TQue<TPosition::C1, 1> biasL1_;
  TQue<TPosition::A2, 1> leftL0_;
  TQue<TPosition::B2, 1> rightL0_;
  TQue<TPosition::C2, 1> biasTable_;
  TQue<TPosition::CO1, 1> sums_;
};

}  // namespace mfusion
