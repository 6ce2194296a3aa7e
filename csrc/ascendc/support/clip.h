// Loads whose addresses may lie outside the tensor, which has `size` elements. What lies outside is
// not copied, and the kernel selects it away.
#pragma once

#include "copy.h"

namespace mfusion {

template <typename T>
__aicore__ inline void CopyClipped(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                                   int64_t start, int32_t rows, int32_t columns, int32_t pitch,
                                   int64_t stride, int64_t size) {
  constexpr int32_t kUnit = 32 / sizeof(T);
  for (int32_t row = 0, done = 1; row < rows; row += done, done = 1) {
    const int64_t first = start + row * stride;
    const int64_t begin = first < 0 ? -first : 0, end = Earlier(size - first, columns);
    if (end - begin == columns) {
      const int64_t room = stride > 0 ? size - first - columns : first;
      done = Least(rows - row, stride ? room / (stride > 0 ? stride : -stride) + 1 : rows);
      CopyIn(dst[row * pitch], src, first, done, columns, pitch, stride);
    } else if (begin < end) {
      DataCopyPadExtParams<T> pad;
      pad.leftPadding = begin % kUnit;
      const DataCopyExtParams copy{1, static_cast<uint32_t>((end - begin) * sizeof(T)), 0, 0, 0};
      DataCopyPad(dst[row * pitch + begin / kUnit * kUnit], src[first + begin], copy, pad);
    }
  }
}

// Serves `count` elements of each row, `words` wide, that lie `offsets` from its start. It copies
// the `length` from offset `low` that hold them all; if that is 0, it gives each element a block.
// Offsets wrap around, but no address of a kernel with 32-bit positions does.
template <typename T>
__aicore__ inline void CopyLookedUp(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                                    int64_t start, int32_t rows, int32_t count, int32_t pitch,
                                    int64_t stride, int64_t size, int32_t words,
                                    const LocalTensor<int32_t>& offsets, int32_t place, int32_t low,
                                    int32_t length) {
  if (length) return CopyClipped(dst, src, int32_t(start + low), rows, length, pitch, stride, size);
  for (int32_t n = 0; n < count; ++n) {
    const int32_t address = start + offsets.GetValue(place + n);
    CopyClipped(dst[n * 32 / sizeof(T)], src, address, rows, words, pitch, stride, size);
  }
}

}  // namespace mfusion
