// Binary instructions on rows of 32-bit elements, which broadcast by strides of zero.
#pragma once

#include "tiles.h"

namespace mfusion {

constexpr int32_t kBlock = 8;    // elements
constexpr int32_t kRepeat = 64;  // elements
constexpr int32_t kMostRepeats = 255;

enum class Op { kAdd, kSub, kMul, kDiv, kMax, kMin, kAnd, kOr };

template <typename T>
struct Rows {
  __aicore__ inline LocalTensor<T> At(int32_t row, int32_t column) const {
    return data[row * pitch + column * step];
  }
  __aicore__ inline Rows From(int32_t column) const { return {data[column], pitch, step}; }

  LocalTensor<T> data;
  int32_t pitch;  // 0 if all rows are the same
  uint8_t step;   // 0 if a row is one block that repeats
};

template <typename T>
__aicore__ inline Rows<T> Dense(const LocalTensor<T>& data, int32_t pitch) {
  return {data, pitch, 1};
}

template <typename T>
__aicore__ inline Rows<T> Repeated(const LocalTensor<T>& data, int32_t pitch) {
  return {data, pitch, 0};
}

// Gives each element a block of its own. `count` is a multiple of a block.
template <typename T>
__aicore__ inline void Spread(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count) {
  for (int32_t done = 0; done < count; done += kMostRepeats * kBlock) {
    Brcb(dst[done * kBlock], src[done], Least((count - done) / kBlock, kMostRepeats), {1, 8});
  }
}

template <Op Name, typename T>
__aicore__ inline void Issue(const LocalTensor<T>& dst, const LocalTensor<T>& a,
                             const LocalTensor<T>& b, uint64_t mask, int32_t repeats,
                             const BinaryRepeatParams& strides) {
  if constexpr (Name == Op::kAdd) Add(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kSub) Sub(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kMul) Mul(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kDiv) Div(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kMax) Max(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kMin) Min(dst, a, b, mask, repeats, strides);
  if constexpr (Name == Op::kAnd || Name == Op::kOr) {  // these take 16 bits at a time
    const auto to = dst.template ReinterpretCast<uint16_t>();
    const auto x = a.template ReinterpretCast<uint16_t>();
    const auto y = b.template ReinterpretCast<uint16_t>();
    if constexpr (Name == Op::kAnd) And(to, x, y, 2 * mask, repeats, strides);
    if constexpr (Name == Op::kOr) Or(to, x, y, 2 * mask, repeats, strides);
  }
}

// Repeats run down the rows or along them, whichever takes fewer instructions.
template <Op Name, typename T>
__aicore__ inline void Rowwise(const Rows<T>& dst, const Rows<T>& a, const Rows<T>& b, int32_t rows,
                               int32_t columns) {
  const bool pitchesFit = (dst.pitch | a.pitch | b.pitch) / kBlock <= UINT8_MAX;
  if (pitchesFit && columns <= rows * kRepeat) {
    const BinaryRepeatParams down(1, a.step, b.step, dst.pitch / kBlock, a.pitch / kBlock,
                                  b.pitch / kBlock);
    for (int32_t row = 0; row < rows; row += kMostRepeats) {
      for (int32_t column = 0; column < columns; column += kRepeat) {
        Issue<Name>(dst.At(row, column), a.At(row, column), b.At(row, column),
                    Least(columns - column, kRepeat), Least(rows - row, kMostRepeats), down);
      }
    }
    return;
  }
  const BinaryRepeatParams along(1, a.step, b.step, 8, 8 * a.step, 8 * b.step);
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t column = 0; column < columns;) {
      const int32_t mask = Least(columns - column, kRepeat);
      const int32_t repeats = Least((columns - column) / mask, kMostRepeats);
      Issue<Name>(dst.At(row, column), a.At(row, column), b.At(row, column), mask, repeats, along);
      column += mask * repeats;
    }
  }
}

template <typename T>
__aicore__ inline void CopyRows(const Rows<T>& dst, const Rows<T>& src, int32_t rows,
                                int32_t columns) {
  Rowwise<Op::kOr>(dst, src, src, rows, columns);
}

}  // namespace mfusion
