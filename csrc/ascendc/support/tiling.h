// Runs on the host: solves a section's block sizes from its extents, and shares out its tiles.
#pragma once

#include "tiles.h"

namespace mfusion::tiling {

constexpr int64_t kUnifiedBuffer = 188160;  // bytes, less what the API keeps for itself
constexpr int64_t kTileOverhead = 512;      // elements that could be computed while a tile starts
constexpr int64_t kCoreOverhead = 8;        // the same for waking one more core
constexpr int64_t kStrip = 128;  // elements; cores are not evened out with shorter copies than this
constexpr int64_t kCacheMargin = 16384;  // bytes that a cache leaves for the tiles to grow into

inline int64_t Smaller(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t Larger(int64_t a, int64_t b) { return a < b ? b : a; }
inline int64_t Parts(int64_t size, int64_t each) { return (size + each - 1) / each; }
inline int64_t Padded(int64_t size, int64_t unit) { return Parts(size, unit) * unit; }

// The length of each part of a split axis. Long parts start on 32-byte boundaries.
inline int64_t PartOf(int64_t extent, int64_t parts) {
  const int64_t length = Parts(extent, parts);
  return length < 1024 ? length : Padded(length, 32);
}

inline float AsFloat(int64_t bits) {
  const uint32_t word = bits;
  float value;
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

// Appends a part to the workspace, and returns its offset.
inline int64_t Reserve(MfusionTiling& head, int64_t bytes) {
  const int64_t offset = head.workspace_bytes;
  head.workspace_bytes += Padded(Larger(bytes, 0), 512);
  return offset;
}

// Lays out the unified buffer. The batches of a queue, each ended by `Close`, take turns in it.
struct Arena {
  // Compare reads whole repeats, so room comes in those.
  void Put(int64_t count, int64_t bits) { PutBytes(Padded(Larger(count, 0), 64) * bits / 8); }
  void PutBytes(int64_t bytes) {
    *offset++ = top;
    top += Padded(bytes, 32);
  }
  void Close(int64_t& region) {
    region = Larger(region, top);
    top = 0;
  }

  uint32_t* offset;
  int64_t top = 0, in = 0, out = 0, scratch = 0;
};

enum Role {
  kOuter,  // cores share out its blocks
  kRow,    // whole for kResident
  kKept,   // whole for all but kInPasses
  kLooped,
};

struct Axis {
  int position;  // in `Tiles`
  Role role;
  int64_t wanted;  // block, before any other axis grows further; 0 if it must stay 1
  int64_t unit;    // that a block is a multiple of, where it can be
};

struct Sizes {
  const int64_t* extent;
  const int32_t* block;
};

using Place = void(const Sizes& tiles, Arena& arena);

class Solver {
 public:
  // `axes` are in the order in which they grow. `work` is the elements for each outer point.
  template <typename AnyTiles>
  Solver(AnyTiles& tiles, const Axis* axes, int rank, int64_t work, int32_t cores)
      : share_(tiles.share),
        extent_(tiles.extent),
        block_(tiles.block),
        offset_(tiles.offset),
        begin_(axes),
        end_(axes + rank),
        work_(Larger(work, 1)),
        cores_(cores) {}

  bool Solve(Place* place, Key key) {
    place_ = place;
    share_.key = key;
    if (!Start()) return false;
    for (const Axis* axis = begin_; axis != end_; ++axis) Grow(*axis);
    for (const Axis* axis = end_; axis-- != begin_;) EvenOut(*axis);
    for (const Axis* axis = begin_; axis != end_; ++axis) {
      if (axis->role != kOuter) Grow(*axis);
    }
    return Fits();
  }

  // Puts the section's cores after those of the earlier sections of its launch.
  void Assign(int32_t& blocks, int32_t& nextCore) const {
    share_.tiles = TileCount();
    share_.cores = Smaller(share_.tiles, cores_);
    share_.firstCore = nextCore;
    share_.allCores = cores_;
    blocks = Smaller(blocks + share_.cores, cores_);
    nextCore = (nextCore + share_.cores) % cores_;
  }

 private:
  int64_t Extent(const Axis& axis) const { return Larger(extent_[axis.position], 1); }
  bool IsFree(const Axis& axis) const {
    if (axis.role == kRow) return share_.key != kResident;
    return axis.role == kKept ? share_.key == kInPasses : axis.wanted > 0;
  }

  bool Fits(int64_t margin = 0) {
    Arena arena{offset_};
    place_({extent_, block_}, arena);
    share_.inBytes = arena.in;
    share_.outBytes = arena.out;
    share_.scratchBytes = arena.scratch;
    return 2 * (arena.in + arena.out) + arena.scratch + margin <= kUnifiedBuffer;
  }

  // Whole rows are worth smaller blocks of the other axes than wanted, but not tiny copies.
  bool Start() {
    const bool isCaching = share_.key == kCaching;  // whose slots are padded to whole units
    for (int shift = 0; shift <= 6; ++shift) {
      for (const Axis* axis = begin_; axis != end_; ++axis) block_[axis->position] = 1;
      bool fits = true;
      for (const Axis* axis = begin_; fits && axis != end_; ++axis) {
        if (!axis->wanted) continue;
        const int64_t least = share_.key == kInPasses ? 1 : Parts(axis->unit, isCaching ? 1 : 2);
        const int64_t size = IsFree(*axis)
                                 ? Smaller(Larger(axis->wanted >> shift, least), Extent(*axis))
                                 : extent_[axis->position];
        if (size < 1 || size > kUnifiedBuffer) return false;
        block_[axis->position] = size;
        fits = Fits();
      }
      if (fits && Fits(isCaching * kCacheMargin)) return true;
    }
    return false;
  }

  // The block that cuts the axis into `count` parts: an aligned one, if they stay about equal.
  int64_t BlockFor(const Axis& axis, int64_t count) const {
    const int64_t even = Parts(Extent(axis), count), aligned = Padded(even, axis.unit);
    return Smaller((aligned - even) * 32 <= even ? aligned : even, Extent(axis));
  }

  void Grow(const Axis& axis) {
    if (!IsFree(axis)) return;
    int32_t& block = block_[axis.position];
    int64_t fitting = block, limit = Smaller(Extent(axis), kUnifiedBuffer);
    for (int64_t trial = limit; fitting < limit; trial = (fitting + limit + 1) / 2) {
      block = trial;
      if (Fits()) {
        fitting = trial;
      } else {
        limit = trial - 1;
      }
    }
    const bool isCut = fitting < Extent(axis) && fitting > axis.unit;
    const int64_t aligned = isCut ? fitting - fitting % axis.unit : fitting;
    block = Smaller(aligned, BlockFor(axis, Parts(Extent(axis), aligned)));
    if (!Fits()) block = fitting;  // a cache holds whole blocks, and may need more of smaller ones
  }

  int64_t TileCount() const {
    int64_t count = 1;
    for (const Axis* axis = begin_; axis != end_; ++axis) {
      if (axis->role != kOuter) continue;
      count *= Parts(Larger(extent_[axis->position], 0), block_[axis->position]);
    }
    return count;
  }

  // Of the busiest core, in elements. Part of one tile's copies overlaps no arithmetic.
  int64_t Time() const {
    int64_t tile = work_;
    for (const Axis* axis = begin_; axis != end_; ++axis) {
      if (axis->role == kOuter) tile *= block_[axis->position];
    }
    const int64_t count = TileCount(), exposed = Smaller(tile, kUnifiedBuffer / 16) / 2;
    return Parts(count, cores_) * (tile + kTileOverhead) + exposed +
           Smaller(count, cores_) * kCoreOverhead;
  }

  void EvenOut(const Axis& axis) {
    if (axis.role != kOuter || !axis.wanted) return;
    int32_t& block = block_[axis.position];
    const int64_t fewest = Parts(Extent(axis), block), least = axis.unit > 1 ? kStrip : 1;
    int64_t best = block, bestTime = Time();
    for (int64_t count = fewest + 1; count <= fewest + 2 * cores_ && block > least; ++count) {
      const int64_t trial = Larger(BlockFor(axis, count), least);
      if (trial >= block) continue;
      block = trial;
      if (const int64_t time = Time(); time < bestTime) {
        best = trial;
        bestTime = time;
      }
    }
    block = best;
  }

  Share& share_;
  const int64_t* extent_;
  int32_t* block_;
  uint32_t* offset_;
  const Axis *begin_, *end_;
  int64_t work_;
  int32_t cores_;
  Place* place_ = nullptr;
};

}  // namespace mfusion::tiling
