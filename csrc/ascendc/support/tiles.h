// What the tiling function tells a section, and how a core walks its share of the tiles.
#pragma once

#define K_MAX_SHAPE_DIM 0  // tensors then carry no shapes, which would fill the stack

#include "abi.h"
#include "kernel_operator.h"

#ifndef MFUSION_LAUNCH
#define MFUSION_LAUNCH(kernel, blocks, stream, ...) kernel<<<blocks, 0, stream>>>(__VA_ARGS__)
#define MFUSION_FAIL(number) AscendC::Trap()
#endif

namespace mfusion {
using namespace AscendC;

// The tiling key, which picks a section's variant.
enum Key : int32_t {
  kResident,  // a tile holds its rows whole
  kCaching,   // as kKeeping, but inputs that several passes read stay on chip as memory holds them
  kKeeping,   // it holds whole only those of the results that it keeps for later stages
  kInPasses,  // it holds none whole, and such results go to the workspace
};

struct Share {
  int64_t tiles;
  Key key;
  int32_t firstCore, cores, allCores;
  uint32_t inBytes, outBytes, scratchBytes;  // a queue has two buffers of its size
};

// The outer axes come first, the slowest one leading.
template <int Axes, int Buffers>
struct Tiles {
  Share share;
  int64_t extent[Axes + 1];
  int32_t block[Axes + 1];
  uint32_t offset[Buffers + 1];
};

__aicore__ inline int32_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

__aicore__ inline int64_t Earlier(int64_t a, int64_t b) { return a < b ? a : b; }

// This core's number among those of a section, which start where the last section's ended.
__aicore__ inline int32_t CoreOf(const Share& share) {
  return (GetBlockIdx() + share.allCores - share.firstCore) % share.allCores;
}

template <typename T>
__aicore__ inline GlobalTensor<T> InMemory(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <HardEvent Event>
__aicore__ inline void Await() {
  const event_t id = static_cast<event_t>(GetTPipePtr()->FetchEventID(Event));
  SetFlag<Event>(id);
  WaitFlag<Event>(id);
}

// A core takes consecutive tiles, so that it keeps what they share.
template <int Rank>
class Walk {
 public:
  template <typename AnyTiles>
  __aicore__ inline explicit Walk(const AnyTiles& tiles)
      : extent_(tiles.extent), block_(tiles.block) {
    const Share& share = tiles.share;
    int64_t first = share.tiles * CoreOf(share) / share.cores;
    left_ = share.tiles * (CoreOf(share) + 1) / share.cores - first;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int64_t count = (extent_[axis] + block_[axis] - 1) / block_[axis];
      start_[axis] = first % count * block_[axis];
      first /= count;
    }
  }

  __aicore__ inline bool More() const { return left_ > 0; }
  __aicore__ inline int64_t Start(int axis) const { return start_[axis]; }
  // Whether this axis, or a slower one, has moved on since the last tile.
  __aicore__ inline bool Moved(int axis) const { return moved_ <= axis; }

  __aicore__ inline void Next() {
    --left_;
    for (moved_ = Rank - 1; moved_ >= 0; --moved_) {
      start_[moved_] += block_[moved_];
      if (start_[moved_] < extent_[moved_]) break;
      start_[moved_] = 0;
    }
  }

 private:
  const int64_t* extent_;
  const int32_t* block_;
  int64_t start_[Rank];
  int64_t left_;
  int moved_ = 0;
};

}  // namespace mfusion
