// Reductions. The lanes of a repeat are combined as a binary tree, as on the chip.
#include "numbers.h"
#include "operands.h"

namespace mfusion::model {

using AscendC::ReduceOrder;

namespace {

template <class T>
class Repeat {
 public:
  Repeat(const Core& core, const Operand& src, const Shape& shape, int64_t repeat)
      : count_(shape.lanes_in(repeat)) {
    int64_t step = src.block_stride == kBlockBytes ? kRepeatBytes : kBlockBytes;
    int64_t bytes = count_ * sizeof(T);
    for (int64_t block = 0, done = 0; done < bytes; ++block, done += step) {
      int64_t address = src.at(repeat, block), part = std::min(step, bytes - done);
      core.check_defined("src", address, part);
      std::memcpy(lanes_ + done / sizeof(T), core.ub + address, part);
    }
  }

  T reduce(Combine how) const {
    T level[kRepeatBytes / sizeof(T)];
    std::memcpy(level, lanes_, count_ * sizeof(T));
    for (int64_t count = count_; count > 1; count = (count + 1) / 2) {
      for (int64_t i = 0; i < count / 2; ++i)
        level[i] = combine(how, level[2 * i], level[2 * i + 1]);
      if (count % 2) level[count / 2] = level[count - 1];
    }
    return level[0];
  }

  // The first lane that holds `extreme`, as raw bits.
  T index_of(T extreme) const {
    Bits<T> lane = 0;
    while (widen(lanes_[lane]) != widen(extreme) && bits_of(lanes_[lane]) != bits_of(extreme))
      ++lane;
    return from_bits<T>(lane);
  }

 private:
  T lanes_[kRepeatBytes / sizeof(T)];
  int64_t count_;
};

}  // namespace

void reduce_repeats(Combine how, const Local& result, const Local& source, int64_t mask,
                    int64_t repeats, int64_t dst_stride, int64_t block_stride,
                    int64_t repeat_stride, ReduceOrder order) {
  Core& core = enter(how == Combine::kSum   ? "WholeReduceSum"
                     : how == Combine::kMax ? "WholeReduceMax"
                                            : "WholeReduceMin");
  check_field("dstRepStride", dst_stride, 0, UINT16_MAX);
  check_field("srcBlkStride", block_stride, 0, UINT16_MAX);
  check_field("srcRepStride", repeat_stride, 0, UINT16_MAX);
  with_type(Floats{}, source.type, [&](auto zero) {
    using T = decltype(zero);
    Shape shape = Shape::masked(core, mask, repeats, kRepeatBytes / sizeof(T));
    int64_t bytes = sizeof(T) * (order == ReduceOrder::ORDER_ONLY_VALUE ? 1 : 2);
    Operand dst{"dst", result, 0, kBlockBytes, dst_stride * bytes, Sharing::kInPlace, bytes, bytes};
    Operand src = Operand::strided("src", source, block_stride, repeat_stride);
    issue_vector(core, shape, dst, {src});
    for (int64_t i = 0; i < shape.repeats; ++i) {
      Repeat<T> repeat(core, src, shape, i);
      T pair[2] = {repeat.reduce(how)};
      if (order != ReduceOrder::ORDER_ONLY_VALUE) pair[1] = repeat.index_of(pair[0]);
      if (order == ReduceOrder::ORDER_INDEX_VALUE) std::swap(pair[0], pair[1]);
      core.write_defined(dst.at(i), pair, bytes);
    }
  });
}

// Repeats are added in order. Other chips use `scratch`, so the model leaves it undefined.
void reduce_sum(const Local& result, const Local& source, const Local& scratch, int64_t count) {
  Core& core = enter("ReduceSum");
  with_type(Floats{}, source.type, [&](auto zero) {
    using T = decltype(zero);
    Shape shape = Shape::counted(core, count, kRepeatBytes / sizeof(T));
    Operand dst{"dst", result, 0, kBlockBytes, 0, Sharing::kInPlace, sizeof(T), sizeof(T)};
    Operand src = Operand::dense("src", source, shape);
    if (!issue_vector(core, shape, dst, {src})) return;
    T sum = Repeat<T>(core, src, shape, 0).reduce(Combine::kSum);
    for (int64_t i = 1; i < shape.repeats; ++i) {
      sum = add(sum, Repeat<T>(core, src, shape, i).reduce(Combine::kSum));
    }
    int64_t scratch_bytes = round_up(shape.repeats * sizeof(T), kBlockBytes);
    core.check("sharedTmpBuffer", scratch, scratch_bytes);
    core.access(scratch.address, scratch.address + scratch_bytes, true);
    core.poison(scratch.address, scratch_bytes);
    core.write_defined(result.address, &sum, sizeof(T));
    ++core.counters.scalar_ub_accesses;  // the vendor's code stores the sum from the scalar unit
  });
}

}  // namespace mfusion::model
