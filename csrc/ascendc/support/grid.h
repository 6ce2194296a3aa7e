// The tiles of a matrix product, and how a cube core hands them to its two vector cores.
#pragma once

#include "tiles.h"

namespace mfusion {

constexpr int32_t kCubeTile = 128;  // rows and columns; two such tiles fill L0C
constexpr int32_t kSlots = 2;       // in the workspace for each cube core, of a tile each
constexpr uint16_t kFilled = 0, kEmptied = 1;  // flags between cores

template <int Rank>
struct Grid {
  int64_t tiles;
  int32_t cores;
  int32_t rows, columns;  // their positions; the other axes count matrices
  int64_t extent[Rank];
  int32_t block[Rank];
};

// Cores take turns along the last axis, so that those that run together read the same rows.
template <int Rank>
class GridWalk {
 public:
  __aicore__ inline GridWalk(const Grid<Rank>& grid, int64_t core) : grid_(grid), core_(core) {
    Locate();
  }

  __aicore__ inline bool More() const { return Tile() < grid_.tiles; }
  __aicore__ inline int64_t Start(int axis) const { return start_[axis]; }
  __aicore__ inline int32_t Size(int axis) const {
    return Least(grid_.block[axis], grid_.extent[axis] - start_[axis]);
  }
  __aicore__ inline int64_t Slot() const {
    return (core_ * kSlots + done_ % kSlots) * kCubeTile * kCubeTile;
  }
  __aicore__ inline void Next() {
    ++done_;
    Locate();
  }

  // For the cube core, around its writes to the slot.
  __aicore__ inline void AwaitSlot() const {
    if (done_ >= kSlots) CrossCoreWaitFlag(kEmptied);
  }
  __aicore__ inline void HandOver() const { CrossCoreSetFlag<2, PIPE_FIX>(kFilled); }
  // For the vector cores, around their reads. No flag is set that the cube will not wait for.
  __aicore__ inline void AwaitTile() const { CrossCoreWaitFlag(kFilled); }
  __aicore__ inline void HandBack() const {
    if (Tile() + kSlots * grid_.cores < grid_.tiles) CrossCoreSetFlag<2, PIPE_MTE2>(kEmptied);
  }

 private:
  __aicore__ inline int64_t Tile() const { return core_ + done_ * grid_.cores; }
  __aicore__ inline void Locate() {
    if (!More()) return;
    int64_t rest = Tile();
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int64_t count = (grid_.extent[axis] + grid_.block[axis] - 1) / grid_.block[axis];
      start_[axis] = rest % count * grid_.block[axis];
      rest /= count;
    }
  }

  const Grid<Rank>& grid_;
  int64_t core_, done_ = 0;
  int64_t start_[Rank];
};

// As `Tiles`, but they cut one tile of the grid.
template <int Axes, int Buffers>
struct HandedTiles {
  Grid<Axes> grid;
  Share share;
  int64_t extent[Axes + 1];
  int32_t block[Axes + 1];
  uint32_t offset[Buffers + 1];
};

// As `Walk`, over this vector core's half of each tile that its cube core finishes.
template <int Rank>
class HandedWalk {
 public:
  template <typename AnyTiles>
  __aicore__ inline explicit HandedWalk(const AnyTiles& tiles)
      : grid_(tiles.grid), block_(tiles.block), cube_(tiles.grid, GetBlockIdx() / 2) {
    Receive();
  }

  __aicore__ inline bool More() const { return cube_.More(); }
  __aicore__ inline int64_t Start(int axis) const { return cube_.Start(axis) + start_[axis]; }
  __aicore__ inline int64_t End(int axis) const { return cube_.Start(axis) + cube_.Size(axis); }
  __aicore__ inline bool Moved(int) const { return true; }
  // Of this part's sums in the workspace.
  __aicore__ inline int64_t Place() const {
    return cube_.Slot() + start_[grid_.rows] * kCubeTile + start_[grid_.columns];
  }

  __aicore__ inline void Next() {
    if (++part_ < end_) return Locate();
    cube_.HandBack();
    cube_.Next();
    Receive();
  }

 private:
  __aicore__ inline int32_t Parts(int axis) const {
    return (cube_.Size(axis) + block_[axis] - 1) / block_[axis];
  }
  __aicore__ inline void Locate() {
    for (int axis = Rank - 1, rest = part_; axis >= 0; rest /= Parts(axis--)) {
      start_[axis] = rest % Parts(axis) * block_[axis];
    }
  }
  __aicore__ inline void Receive() {
    for (; cube_.More(); cube_.HandBack(), cube_.Next()) {
      cube_.AwaitTile();
      const int32_t parts = Parts(grid_.rows) * Parts(grid_.columns), half = GetBlockIdx() % 2;
      part_ = parts * half / 2;
      end_ = parts * (half + 1) / 2;
      if (part_ < end_) return Locate();
    }
  }

  const Grid<Rank>& grid_;
  const int32_t* block_;
  GridWalk<Rank> cube_;
  int32_t start_[Rank];
  int32_t part_ = 0, end_ = 0;
};

}  // namespace mfusion
