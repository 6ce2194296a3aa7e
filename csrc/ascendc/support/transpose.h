// Transposes 32-bit elements, 16 rows by 8 columns to a repeat.
#pragma once

#include "broadcast.h"

namespace mfusion {

constexpr int32_t kListed = NCHW_CONV_ADDR_LIST_SIZE;

// `src` has `rows` of `columns`. The rows of `dst` are padded to a multiple of 16 elements.
// `spare` has 16 blocks, and takes what the padding of `src` turns into.
template <typename T>
__aicore__ inline void Turn(const Rows<T>& dst, const LocalTensor<T>& spare, const Rows<T>& src,
                            int32_t rows, int32_t columns) {
  uint64_t to[kListed], from[kListed];
  for (int32_t row = 0; row < rows; row += kListed) {
    for (int32_t column = 0, repeats; column < columns; column += repeats * kBlock) {
      repeats = columns - column < kBlock ? 1 : Least((columns - column) / kBlock, kMostRepeats);
      for (int32_t n = 0; n < kListed; ++n) {
        from[n] = (uint64_t)src.At(Least(row + n, rows - 1), column).GetPhyAddr();
        const LocalTensor<T> block = column + n / 2 < columns
                                         ? dst.At(column + n / 2, row + n % 2 * kBlock)
                                         : spare[n * kBlock];
        to[n] = (uint64_t)block.GetPhyAddr();
      }
      const bool isRepeated = repeats > 1;  // a lone repeat would start one stride on
      const TransDataTo5HDParams steps(false, false, repeats, isRepeated * dst.pitch, isRepeated);
      TransDataTo5HD<T>(to, from, steps);
    }
    if (columns % kBlock) PipeBarrier<PIPE_V>();  // the next rows write `spare` again
  }
}

}  // namespace mfusion
