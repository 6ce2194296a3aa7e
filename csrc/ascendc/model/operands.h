// Which bytes a vector instruction touches, and the checks that all such instructions share.
#pragma once

#include <initializer_list>

#include "core.h"

namespace mfusion::model {

struct Shape {
  // The count form, for `width` lanes in a repeat.
  static Shape counted(Core& core, int64_t count, int64_t width);
  // The strided form.
  static Shape masked(const Core& core, int64_t mask, int64_t repeats, int64_t width);

  int64_t lanes_in(int64_t repeat) const { return repeat + 1 == repeats ? last_lanes : lanes; }

  int64_t repeats, lanes, last_lanes;
  bool is_counted;
};

// What may be shared between a source and the destination.
enum class Sharing {
  kNothing,
  kInPlace,  // within a repeat, the same start and strides; and no repeat reads an earlier result
  kAccumulate,  // as kInPlace, but a repeat may read an earlier result
};

struct Operand {
  static Operand dense(const char* role, const Local& tensor, const Shape& shape,
                       Sharing sharing = Sharing::kInPlace);
  static Operand bit_mask(const char* role, const Local& tensor, const Shape& shape);
  // Strides count blocks.
  static Operand strided(const char* role, const Local& tensor, int64_t block_stride,
                         int64_t repeat_stride, Sharing sharing = Sharing::kInPlace);
  // Every lane holds `*value`. It lives in the part of UB that the API keeps.
  static Operand scalar(Core& core, Type type, const void* value);

  int64_t at(int64_t repeat, int64_t block = 0) const {
    return tensor.address + repeat * repeat_stride + block * block_stride;
  }
  int64_t bytes_in(const Shape& shape, int64_t repeat) const {
    return fixed_bytes ? fixed_bytes : (shape.lanes_in(repeat) * lane_bits + 7) / 8;
  }

  const char* role;  // null for a scalar
  Local tensor;
  int64_t lane_bits;
  int64_t block_stride, repeat_stride;  // in bytes
  Sharing sharing;
  int64_t fixed_bytes = 0;  // a repeat's bytes, where they do not depend on its lanes
  int64_t alignment = kBlockBytes;
};

// Checks and records one vector instruction. Returns false if it has nothing to do.
bool issue_vector(Core& core, const Shape& shape, const Operand& dst,
                  std::initializer_list<Operand> sources);

// The blocks of UB that earlier repeats of an instruction wrote.
class WrittenBlocks {
 public:
  void add(int64_t address) { words_[address / kBlockBytes / 64] |= bit(address); }
  bool has(int64_t address) const { return words_[address / kBlockBytes / 64] & bit(address); }

 private:
  static uint64_t bit(int64_t address) { return uint64_t{1} << (address / kBlockBytes % 64); }
  uint64_t words_[kUbBytes / kBlockBytes / 64] = {};
};

}  // namespace mfusion::model
