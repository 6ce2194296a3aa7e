// Moves elements within the unified buffer.
#pragma once

#include "tiles.h"

namespace mfusion {

// Counts from 0, given the first 64 numbers. CreateVecIndex would stall the scalar unit, and with
// it the copies of the next tile.
__aicore__ inline void Iota(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& first,
                            int32_t count) {
  Adds(dst, first, 0, Least(count, 64));
  for (int32_t done = 64; done < count; done *= 2) {
    PipeBarrier<PIPE_V>();
    Adds(dst[done], dst, done, Least(count - done, done));
  }
}

// One Gather takes at most 255 repeats.
template <typename T>
__aicore__ inline void Shuffle(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                               const LocalTensor<uint32_t>& offsets, uint32_t base, int32_t count) {
  for (int32_t done = 0; done < count; done += 255 * 64) {
    Gather(dst[done], src, offsets[done], base, Least(count - done, 255 * 64));
  }
}

}  // namespace mfusion
