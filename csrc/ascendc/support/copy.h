// Copies rows of any length. They lie `pitch` elements apart on chip, and `stride` in main memory.
#pragma once

#include "tiles.h"

namespace mfusion {

template <typename T>
struct Bursts {
  __aicore__ inline Bursts(int32_t rows, int32_t columns, int32_t pitch, int64_t stride) {
    const int64_t gap = (stride - columns) * static_cast<int64_t>(sizeof(T));
    const bool isOneRun = gap == 0 && pitch == columns;
    const bool hasGap = gap >= 0 && gap <= UINT32_MAX;  // one that the instruction can skip
    rowsEach = isOneRun ? rows : hasGap ? 4095 : 1;
    rowsInBlock = isOneRun ? rows : 1;
    bytes = rowsInBlock * columns * sizeof(T);
    memoryGap = hasGap ? gap : 0;
    chipGap = (pitch - columns) * sizeof(T) / 32;
  }

  __aicore__ inline uint16_t Blocks(int32_t rowsLeft) const {
    return Least(rowsLeft, rowsEach) / rowsInBlock;
  }

  int32_t rowsEach, rowsInBlock;
  uint32_t bytes, memoryGap, chipGap;
};

template <typename T>
__aicore__ inline void CopyIn(const LocalTensor<T>& dst, const GlobalTensor<T>& src, int64_t start,
                              int32_t rows, int32_t columns, int32_t pitch, int64_t stride) {
  const Bursts<T> bursts(rows, columns, pitch, stride);
  for (int32_t row = 0; row < rows; row += bursts.rowsEach) {
    const DataCopyExtParams copy{bursts.Blocks(rows - row), bursts.bytes, bursts.memoryGap,
                                 bursts.chipGap, 0};
    DataCopyPad(dst[row * pitch], src[start + row * stride], copy, DataCopyPadExtParams<T>());
  }
}

template <typename T>
__aicore__ inline void CopyOut(const LocalTensor<T>& src, const GlobalTensor<T>& dst, int64_t start,
                               int32_t rows, int32_t columns, int32_t pitch, int64_t stride) {
  const Bursts<T> bursts(rows, columns, pitch, stride);
  for (int32_t row = 0; row < rows; row += bursts.rowsEach) {
    const DataCopyExtParams copy{bursts.Blocks(rows - row), bursts.bytes, bursts.chipGap,
                                 bursts.memoryGap, 0};
    DataCopyPad(dst[start + row * stride], src[row * pitch], copy);
  }
}

}  // namespace mfusion
