// Reductions within a tile. They combine halves, so a sum's error grows with the log of its length.
// `scratch` is as large as `src`, and may be `src` itself.
#pragma once

#include "broadcast.h"

namespace mfusion {

// Shortens rows to at most `most` columns, by shifts of multiples of `unit`. Returns where they
// are.
template <Op Name, typename T>
__aicore__ inline Rows<T> Halve(const LocalTensor<T>& scratch, Rows<T> from, int32_t rows,
                                int32_t& columns, int32_t unit, int32_t most) {
  const Rows<T> to = Dense(scratch, from.pitch);
  for (bool isFirst = true; columns > most; isFirst = false) {
    const int32_t kept = (columns + 2 * unit - 1) / (2 * unit) * unit, paired = columns - kept;
    if (isFirst && paired < kept) {
      const int32_t alone = paired / kBlock * kBlock;
      CopyRows(to.From(alone), from.From(alone), rows, kept - alone);
      PipeBarrier<PIPE_V>();
    }
    Rowwise<Name>(to, from, from.From(kept), rows, paired);
    PipeBarrier<PIPE_V>();
    from = to;
    columns = kept;
  }
  return from;
}

// Reduces rows of `columns` elements, `pitch` apart, to `width` elements, a multiple of a block.
// Element i of a row goes to element i % width.
template <Op Name, typename T>
__aicore__ inline void Fold(const LocalTensor<T>& dst, const LocalTensor<T>& scratch,
                            const LocalTensor<T>& src, int32_t rows, int32_t columns, int32_t pitch,
                            int32_t width) {
  const Rows<T> rest = Halve<Name>(scratch, Dense(src, pitch), rows, columns, width, width);
  CopyRows(Dense(dst, width), rest, rows, columns);
}

// Reduces each row to one element. Those of a group lie side by side, and groups `dstPitch` apart.
template <Op Name>
__aicore__ inline void ReduceRows(const LocalTensor<float>& dst, const LocalTensor<float>& scratch,
                                  const LocalTensor<float>& src, int32_t groups, int32_t rows,
                                  int32_t dstPitch, int32_t columns, int32_t pitch) {
  constexpr int32_t kRowsEach = kMostRepeats / kBlock * kBlock;
  constexpr ReduceOrder kOrder = ReduceOrder::ORDER_ONLY_VALUE;
  const auto rest =
      Halve<Name>(scratch, Dense(src, pitch), groups * rows, columns, kBlock, kRepeat);
  for (int32_t group = 0; group < groups; ++group) {
    for (int32_t row = 0; row < rows; row += kRowsEach) {
      const LocalTensor<float> to = dst[group * dstPitch + row];
      const LocalTensor<float> from = rest.At(group * rows + row, 0);
      const int32_t repeats = Least(rows - row, kRowsEach), stride = pitch / kBlock;
      if constexpr (Name == Op::kAdd) {
        WholeReduceSum(to, from, columns, repeats, 1, 1, stride);
      } else if constexpr (Name == Op::kMax) {
        WholeReduceMax(to, from, columns, repeats, 1, 1, stride, kOrder);
      } else {
        WholeReduceMin(to, from, columns, repeats, 1, 1, stride, kOrder);
      }
    }
  }
}

}  // namespace mfusion
