#include "operands.h"

namespace mfusion::model {
namespace {

int64_t blocks_in(int64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

bool is_dense(const Shape& shape, const Operand& operand) {
  return operand.block_stride == kBlockBytes && operand.repeat_stride == operand.bytes_in(shape, 0);
}

int64_t end_of(const Shape& shape, const Operand& operand) {
  auto end_of_repeat = [&](int64_t repeat) {
    int64_t bytes = operand.bytes_in(shape, repeat), last = blocks_in(bytes) - 1;
    if (!operand.block_stride) return operand.at(repeat) + std::min(bytes, kBlockBytes);
    return operand.at(repeat, last) + bytes - last * kBlockBytes;
  };
  int64_t end = end_of_repeat(shape.repeats - 1);
  return shape.repeats > 1 ? std::max(end, end_of_repeat(shape.repeats - 2)) : end;
}

void record(Core& core, const Shape& shape, const Operand& operand, bool writes) {
  if (is_dense(shape, operand)) return core.access(operand.at(0), end_of(shape, operand), writes);
  int64_t begin = operand.at(0), end = begin;
  auto add = [&](int64_t address, int64_t bytes) {
    if (address < begin || address > end) {
      core.access(begin, end, writes);
      begin = end = address;
    }
    end = std::max(end, address + bytes);
  };
  for (int64_t repeat = 0; repeat < shape.repeats; ++repeat) {
    int64_t bytes = operand.bytes_in(shape, repeat);
    for (int64_t block = 0; bytes > 0; ++block, bytes -= kBlockBytes) {
      add(operand.at(repeat, block), std::min(bytes, kBlockBytes));
    }
  }
  core.access(begin, end, writes);
}

void check_overlap(const Shape& shape, const Operand& dst, const Operand& src) {
  if (dst.at(0) >= end_of(shape, src) || src.at(0) >= end_of(shape, dst)) return;
  if (shape.is_counted && src.sharing != Sharing::kNothing && dst.at(0) == src.at(0)) return;
  auto refuse_overlap = [&](const char* how) {
    refuse(Rule::kOverlap, "dst at UB byte %ld overlaps %s at %ld%s", dst.at(0), src.role,
           src.at(0), how);
  };
  if (shape.is_counted || src.sharing == Sharing::kNothing) refuse_overlap("");

  WrittenBlocks written;
  for (int64_t repeat = 0; repeat < shape.repeats; ++repeat) {
    int64_t dst_blocks = blocks_in(dst.bytes_in(shape, repeat));
    int64_t src_blocks = blocks_in(src.bytes_in(shape, repeat));
    bool in_place = dst.at(repeat) == src.at(repeat) &&
                    (dst.block_stride == src.block_stride || dst_blocks == 1);
    for (int64_t block = 0; block < src_blocks; ++block) {
      int64_t address = src.at(repeat, block);
      if (src.sharing != Sharing::kAccumulate && written.has(address)) {
        refuse_overlap(", which a later repeat reads");
      }
      for (int64_t other = 0; !in_place && other < dst_blocks; ++other) {
        if (dst.at(repeat, other) / kBlockBytes == address / kBlockBytes)
          refuse_overlap(" in part");
      }
    }
    for (int64_t block = 0; block < dst_blocks; ++block) written.add(dst.at(repeat, block));
  }
}

Shape of_count(int64_t count, int64_t width, bool is_counted) {
  check_field("count", count, 0, INT32_MAX);
  int64_t repeats = (count + width - 1) / width;
  return {repeats, width, count - (repeats - 1) * width, is_counted};
}

}  // namespace

Shape Shape::counted(Core& core, int64_t count, int64_t width) {
  core.counter_mode = false;  // the count forms switch it on and then off
  return of_count(count, width, true);
}

Shape Shape::masked(const Core& core, int64_t mask, int64_t repeats, int64_t width) {
  check_field("repeatTime", repeats, 0, kMaxRepeats);
  if (core.counter_mode) return of_count(mask, width, false);
  check_field("mask", mask, 0, width);
  return {mask ? repeats : 0, mask, mask, false};
}

Operand Operand::dense(const char* role, const Local& tensor, const Shape& shape, Sharing sharing) {
  int64_t size = size_of(tensor.type);
  return {role, tensor, size * 8, kBlockBytes, shape.lanes * size, sharing};
}

Operand Operand::bit_mask(const char* role, const Local& tensor, const Shape& shape) {
  return {role, tensor, 1, kBlockBytes, shape.lanes / 8, Sharing::kNothing};
}

Operand Operand::strided(const char* role, const Local& tensor, int64_t block_stride,
                         int64_t repeat_stride, Sharing sharing) {
  return {role,
          tensor,
          size_of(tensor.type) * 8,
          block_stride * kBlockBytes,
          repeat_stride * kBlockBytes,
          sharing};
}

Operand Operand::scalar(Core& core, Type type, const void* value) {
  core.write_defined(kUsableBytes, value, size_of(type));
  for (int64_t filled = size_of(type); filled < kRepeatBytes; filled *= 2) {
    core.move(kUsableBytes + filled, kUsableBytes, filled);
  }
  return strided(nullptr, {type, 0, 0, kUsableBytes}, 1, 0);
}

bool issue_vector(Core& core, const Shape& shape, const Operand& dst,
                  std::initializer_list<Operand> sources) {
  if (!shape.repeats) return false;
  auto check = [&](const Operand& operand) {
    core.check(operand.role, operand.tensor, end_of(shape, operand) - operand.at(0),
               operand.alignment);
  };
  check(dst);
  core.issue_vector(shape.repeats);
  for (const Operand& source : sources) {
    if (!source.role) continue;
    check(source);
    check_overlap(shape, dst, source);
    record(core, shape, source, false);
  }
  record(core, shape, dst, true);
  return true;
}

}  // namespace mfusion::model
