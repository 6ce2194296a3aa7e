// Instructions whose result in a lane depends on that lane alone.
#include "numbers.h"
#include "operands.h"

namespace mfusion::model {
namespace {

// Computes `lanes` lanes and their shadows.
using Loop = void (*)(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t lanes);

// Any undefined bit of an operand makes the whole lane undefined.
template <class T>
void spread_poison(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t lanes) {
  using U = Bits<T>;
  for (size_t i = kShadow; i < kShadow + lanes * sizeof(T); i += sizeof(T)) {
    store<U>(dst + i, load<U>(a + i) | load<U>(b + i) ? U(-1) : U(0));
  }
}

template <class T, T (*function)(T, T)>
void arithmetic(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t lanes) {
  spread_poison<T>(dst, a, b, lanes);
  for (size_t i = 0; i < lanes * sizeof(T); i += sizeof(T)) {
    store(dst + i, function(load<T>(a + i), load<T>(b + i)));
  }
}

// A defined bit that decides the result, 0 for And and 1 for Or, makes the result defined.
template <bool is_or>
void bitwise(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t lanes) {
  for (int64_t i = 0; i < lanes * 2; ++i) {
    int x = a[i], y = b[i], x_shadow = a[kShadow + i], y_shadow = b[kShadow + i];
    int decided = ((is_or ? x : ~x) & ~x_shadow) | ((is_or ? y : ~y) & ~y_shadow);
    dst[i] = is_or ? x | y : x & y;
    dst[kShadow + i] = (x_shadow | y_shadow) & ~decided;
  }
}

void invert(uint8_t* dst, const uint8_t* a, const uint8_t*, int64_t lanes) {
  for (int64_t i = 0; i < lanes * 2; ++i) dst[i] = ~a[i];
  std::memmove(dst + kShadow, a + kShadow, lanes * 2);
}

// A signed shift keeps the sign bit, to the left as well.
template <class T, bool left>
void shift(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t lanes) {
  constexpr uint64_t kSign = std::is_signed_v<T> ? uint64_t{1} << (sizeof(T) * 8 - 1) : 0;
  T bits = load<T>(b);
  check_field("the shift", bits, 0, sizeof(T) * 8);
  for (size_t plane : {int64_t{0}, kShadow}) {
    for (size_t i = plane; i < plane + lanes * sizeof(T); i += sizeof(T)) {
      int64_t value = load<T>(a + i);
      uint64_t shifted = left ? static_cast<uint64_t>(value) << bits : value >> bits;
      store<T>(dst + i, (shifted & ~kSign) | (value & kSign));
    }
  }
}

// The vendor states only that these miss a relative error of 1e-4. The model keeps nine bits.
float coarse(float value) {
  return value != value ? value : from_bits<float>((bits_of(value) + 0x4000) & ~0x7fffu);
}

// clang-format off
template <class T> T subtract(T a, T b) { return narrow<T>(wrapping(a) - wrapping(b)); }
template <class T> T multiply(T a, T b) { return narrow<T>(wrapping(a) * wrapping(b)); }
template <class T> T divide(T a, T b) { return narrow<T>(widen(a) / widen(b)); }
template <class T> T absolute(T a, T) { return narrow<T>(__builtin_fabsf(widen(a))); }
template <class T> T exponential(T a, T) { return narrow<T>(__builtin_expf(widen(a))); }
template <class T> T logarithm(T a, T) { return narrow<T>(__builtin_logf(widen(a))); }
template <class T> T root(T a, T) { return narrow<T>(__builtin_sqrtf(widen(a))); }
template <class T> T inverse_root(T a, T) { return narrow<T>(coarse(1 / __builtin_sqrtf(widen(a)))); }
template <class T> T reciprocal(T a, T) { return narrow<T>(coarse(1 / widen(a))); }
template <class T> T relu(T a, T) { return maximum(a, T{}); }
template <class T> T first(T a, T) { return a; }
// clang-format on

struct Definition {
  const char* name;
  Loop (*loop_for)(Type);
  bool accumulates = false;  // whether a repeat's src1 may be an earlier repeat's dst
};

#define LOOP(types, ...)                         \
  [](Type type) {                                \
    Loop loop = nullptr;                         \
    with_type(types{}, type, [&](auto zero) {    \
      using T [[maybe_unused]] = decltype(zero); \
      loop = __VA_ARGS__;                        \
    });                                          \
    return loop;                                 \
  }
#define ARITHMETIC(types, function) LOOP(types, arithmetic<T, function<T>>)

using Shorts = Types<int16_t, uint16_t>;
using Integers = Types<int16_t, uint16_t, int32_t, uint32_t>;
using Rectified = Types<half, float, int32_t>;

// In the order of Op.
const Definition kDefinitions[] = {
    {"Add", ARITHMETIC(Numbers, add), true},
    {"Sub", ARITHMETIC(Numbers, subtract), true},
    {"Mul", ARITHMETIC(Numbers, multiply), true},
    {"Div", ARITHMETIC(Floats, divide)},
    {"Max", ARITHMETIC(Numbers, maximum), true},
    {"Min", ARITHMETIC(Numbers, minimum), true},
    {"And", LOOP(Shorts, bitwise<false>)},
    {"Or", LOOP(Shorts, bitwise<true>)},
    {"Adds", ARITHMETIC(Numbers, add)},
    {"Muls", ARITHMETIC(Numbers, multiply)},
    {"Maxs", ARITHMETIC(Numbers, maximum)},
    {"Mins", ARITHMETIC(Numbers, minimum)},
    {"ShiftLeft", LOOP(Integers, shift<T, true>)},
    {"ShiftRight", LOOP(Integers, shift<T, false>)},
    {"Abs", ARITHMETIC(Floats, absolute)},
    {"Exp", ARITHMETIC(Floats, exponential)},
    {"Ln", ARITHMETIC(Floats, logarithm)},
    {"Sqrt", ARITHMETIC(Floats, root)},
    {"Rsqrt", ARITHMETIC(Floats, inverse_root)},
    {"Reciprocal", ARITHMETIC(Floats, reciprocal)},
    {"Relu", ARITHMETIC(Rectified, relu)},
    {"Not", LOOP(Shorts, invert)},
    {"Duplicate", LOOP(Movable, arithmetic<Bits<T>, first<Bits<T>>>)},
};
static_assert(std::size(kDefinitions) == static_cast<size_t>(Op::kDuplicate) + 1);

void run(Core& core, const Definition& definition, const Shape& shape, const Local& dst_tensor,
         const Local* src0, const Local* src1, const void* scalar,
         const AscendC::BinaryRepeatParams& s) {
  Type type = dst_tensor.type;
  Loop loop = definition.loop_for(type);
  bool accumulates =
      definition.accumulates && type != Type::kInt16 && (!s.dstRepStride || !s.src1RepStride);
  Operand dst = Operand::strided("dst", dst_tensor, s.dstBlkStride, s.dstRepStride);
  Operand a = src0 ? Operand::strided("src0", *src0, s.src0BlkStride, s.src0RepStride)
                   : Operand::scalar(core, type, scalar);
  Operand b = a;
  b.role = nullptr;
  if (src1) {
    b = Operand::strided("src1", *src1, s.src1BlkStride, s.src1RepStride,
                         accumulates ? Sharing::kAccumulate : Sharing::kInPlace);
  } else if (src0 && scalar) {
    b = Operand::scalar(core, type, scalar);
  }
  if (!issue_vector(core, shape, dst, {a, b})) return;

  bool contiguous = dst.block_stride == kBlockBytes && a.block_stride == kBlockBytes &&
                    b.block_stride == kBlockBytes;
  int64_t step = (contiguous ? kRepeatBytes : kBlockBytes) / size_of(type);
  for (int64_t repeat = 0; repeat < shape.repeats; ++repeat) {
    for (int64_t block = 0, left = shape.lanes_in(repeat); left > 0; ++block, left -= step) {
      loop(core.ub + dst.at(repeat, block), core.ub + a.at(repeat, block),
           core.ub + b.at(repeat, block), std::min(left, step));
    }
  }
}

}  // namespace

void lanewise(Op op, const Local& dst, const Local* a, const Local* b, const void* scalar,
              int64_t count) {
  const Definition& definition = kDefinitions[static_cast<int>(op)];
  Core& core = enter(definition.name);
  Shape shape = Shape::counted(core, count, kRepeatBytes / size_of(dst.type));
  run(core, definition, shape, dst, a, b, scalar, {});
}

void lanewise(Op op, const Local& dst, const Local* a, const Local* b, const void* scalar,
              int64_t mask, int64_t repeats, const AscendC::BinaryRepeatParams& strides) {
  const Definition& definition = kDefinitions[static_cast<int>(op)];
  Core& core = enter(definition.name);
  int64_t widest = b ? UINT8_MAX : UINT16_MAX;
  check_field("dstBlkStride", strides.dstBlkStride, 1, widest);
  check_field("src0BlkStride", strides.src0BlkStride, 0, widest);
  check_field("src1BlkStride", strides.src1BlkStride, 0, widest);
  check_field("dstRepStride", strides.dstRepStride, 0, UINT8_MAX);
  check_field("src0RepStride", strides.src0RepStride, 0, UINT8_MAX);
  check_field("src1RepStride", strides.src1RepStride, 0, UINT8_MAX);
  Shape shape = Shape::masked(core, mask, repeats, kRepeatBytes / size_of(dst.type));
  run(core, definition, shape, dst, a, b, scalar, strides);
}

}  // namespace mfusion::model
