// The rounds of a scan whose reach is a multiple of a block, and so needs no Gather.
#pragma once

#include "broadcast.h"

namespace mfusion {

// Each element of `src` already combines the `reach` up to it. `scratch` may be `src` itself.
template <Op Name, typename T>
__aicore__ inline void ScanFrom(const LocalTensor<T>& dst, const LocalTensor<T>& scratch,
                                const LocalTensor<T>& src, int32_t rows, int32_t columns,
                                int32_t reach) {
  Rows<T> from = Dense(src, columns);
  bool isInDst = false;
  for (; reach < columns; reach *= 2, isInDst = !isInDst) {
    const Rows<T> to = Dense(isInDst ? scratch : dst, columns);
    CopyRows(to, from, rows, reach);
    Rowwise<Name>(to.From(reach), from, from.From(reach), rows, columns - reach);
    PipeBarrier<PIPE_V>();
    from = to;
  }
  if (!isInDst) CopyRows(Dense(dst, columns), from, rows, columns);
}

}  // namespace mfusion
