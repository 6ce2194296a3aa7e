// Instructions that move values between lanes, and CreateVecIndex.
#include "numbers.h"
#include "operands.h"

namespace mfusion::model {
namespace {

// Copies one element with its shadow.
template <class T>
void move_element(uint8_t* to, const uint8_t* from) {
  std::memcpy(to, from, sizeof(T));
  std::memcpy(to + kShadow, from + kShadow, sizeof(T));
}

constexpr int kListed = AscendC::NCHW_CONV_ADDR_LIST_SIZE;

// Lane i of block j goes to place j of row i. A row of 16 fills half a block, one or two.
template <class T>
void transpose_repeat(uint8_t* ub, const int64_t* dst, const int64_t* src,
                      const AscendC::TransDataTo5HDParams& params) {
  constexpr int kLanes = kBlockBytes / sizeof(T);
  constexpr int kRows = std::min(kLanes, kListed);
  int src_skip = sizeof(T) == 1 && params.srcHighHalf ? kListed : 0;
  int dst_skip = sizeof(T) == 1 && params.dstHighHalf ? kListed : 0;
  for (uint8_t* plane : {ub, ub + kShadow}) {
    T blocks[kListed][kLanes];
    for (int j = 0; j < kListed; ++j) std::memcpy(blocks[j], plane + src[j], kBlockBytes);
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < kListed; ++j) {
        int place = i * kListed + j;
        store(plane + dst[place / kRows] + (dst_skip + place % kRows) * sizeof(T),
              blocks[j][src_skip + i]);
      }
    }
  }
}

}  // namespace

// Like the vendor's, this writes the first block from the scalar unit, without waiting for other
// pipes, and then doubles it with vector instructions.
void create_index(const Local& dst, const void* first, int64_t count) {
  Core& core = enter("CreateVecIndex");
  with_type(Numbers{}, dst.type, [&](auto zero) {
    using T = decltype(zero);
    Shape shape = Shape::counted(core, count, kRepeatBytes / sizeof(T));
    if (!count) return;
    int64_t bytes = count * sizeof(T), head = std::min(bytes, kBlockBytes);
    core.check("dst", dst, bytes);
    core.issue(PIPE_S);
    core.access(dst.address, dst.address + head, true);
    core.counters.scalar_ub_accesses += head / sizeof(T);
    core.order(AscendC::HardEvent::S_V);
    if (bytes > head) {
      core.issue_vector(shape.repeats);
      core.access(dst.address, dst.address + head, false);
      core.access(dst.address + head, dst.address + bytes, true);
    }
    for (int64_t i = 0; i < count; ++i) {
      T value = add(load<T>(first), narrow<T>(i));
      core.write_defined(dst.address + i * sizeof(T), &value, sizeof(T));
    }
  });
}

void broadcast_blocks(const Local& result, const Local& source, int64_t repeats,
                      const AscendC::BrcbRepeatParams& strides) {
  Core& core = enter("Brcb");
  check_field("repeatTime", repeats, 0, kMaxRepeats);
  check_field("dstBlkStride", strides.dstBlkStride, 1, UINT16_MAX);
  check_field("dstRepStride", strides.dstRepStride, 0, UINT16_MAX);
  with_type(Movable{}, result.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int64_t kBlocks = kRepeatBytes / kBlockBytes;
    Shape shape{repeats, kBlocks, kBlocks, false};
    Operand dst = Operand::strided("dst", result, strides.dstBlkStride, strides.dstRepStride);
    dst.fixed_bytes = kRepeatBytes;
    Operand src = Operand::dense("src", source, shape, Sharing::kNothing);
    issue_vector(core, shape, dst, {src});
    for (int64_t i = 0; i < repeats * kBlocks; ++i) {
      uint8_t* block = core.ub + dst.at(i / kBlocks, i % kBlocks);
      for (int64_t at = 0; at < kBlockBytes; at += sizeof(T)) {
        move_element<T>(block + at, core.ub + source.address + i * sizeof(T));
      }
    }
  });
}

void gather(const Local& dst, const Local& src, const Local& offsets, int64_t base, int64_t count) {
  Core& core = enter("Gather");
  check_field("srcBaseAddr", base, 0, UINT32_MAX);
  with_type(Movable{}, dst.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int64_t kSize = sizeof(T), kWidth = kRepeatBytes / kSize;
    // The vendor's code keeps the number of whole repeats in eight bits.
    check_field("count", count, 0, (kMaxRepeats + 1) * kWidth - 1);
    Shape shape = Shape::counted(core, count, kWidth);
    if (!issue_vector(core, shape, Operand::dense("dst", dst, shape),
                      {Operand::dense("srcOffset", offsets, shape, Sharing::kNothing)})) {
      return;
    }
    core.check_defined("srcOffset", offsets.address, count * 4);
    auto offset = [&](int64_t i) -> int64_t {
      return load<uint32_t>(core.ub + offsets.address + i * 4);
    };
    int64_t low = INT64_MAX, high = 0;
    for (int64_t i = 0; i < count; ++i) {
      if ((base | offset(i)) % kSize) {
        refuse(Rule::kAlignment, "lane %ld reads at byte %ld + %ld, within an element", i, base,
               offset(i));
      }
      low = std::min(low, offset(i));
      high = std::max(high, offset(i) + kSize);
    }
    core.check("src", src, base + high);
    int64_t origin = src.address + base;
    if (dst.address < origin + high && origin + low < dst.address + count * kSize) {
      refuse(Rule::kOverlap, "dst at UB byte %ld overlaps src at %ld", dst.address, origin);
    }
    core.access(origin + low, origin + high, false);
    for (int64_t i = 0; i < count; ++i) {
      move_element<T>(core.ub + dst.address + i * kSize, core.ub + origin + offset(i));
    }
  });
}

void transpose_blocks(const Local* dst, const Local* src,
                      const AscendC::TransDataTo5HDParams& params) {
  Core& core = enter("TransDataTo5HD");
  int64_t repeats = params.repeatTimes;
  check_field("repeatTimes", repeats, 0, kMaxRepeats);
  check_field("dstRepStride", params.dstRepStride, 0, UINT16_MAX);
  check_field("srcRepStride", params.srcRepStride, 0, UINT16_MAX);
  using Transposable = Types<int8_t, uint8_t, int16_t, uint16_t, half, int32_t, uint32_t, float>;
  with_type(Transposable{}, dst->type, [&](auto zero) {
    if (repeats) core.issue_vector(repeats);
    WrittenBlocks written;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      int64_t steps = repeats == 1 ? 1 : repeat;  // a lone repeat starts one stride on
      auto locate = [&](const char* role, Local block, int64_t stride, bool writes) {
        block.address += steps * stride * kBlockBytes;
        core.check(role, block, kBlockBytes);
        core.access(block.address, block.address + kBlockBytes, writes);
        return block.address;
      };
      int64_t from[kListed], to[kListed];
      for (int i = 0; i < kListed; ++i) {
        from[i] = locate("srcList", src[i], params.srcRepStride, false);
        if (written.has(from[i])) refuse(Rule::kOverlap, "a repeat reads an earlier one's result");
      }
      for (int i = 0; i < kListed; ++i) {
        to[i] = locate("dstList", dst[i], params.dstRepStride, true);
        written.add(to[i]);
      }
      bool in_place = !std::memcmp(from, to, sizeof(from));
      for (int i = 0; !in_place && i < kListed; ++i) {
        if (written.has(from[i])) refuse(Rule::kOverlap, "dstList overlaps srcList in part");
      }
      transpose_repeat<Bits<decltype(zero)>>(core.ub, to, from, params);
    }
  });
}

}  // namespace mfusion::model
