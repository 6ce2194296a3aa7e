// Compare and Select. A mask has a bit for each lane, low bit first.
#include "numbers.h"
#include "operands.h"

namespace mfusion::model {

using AscendC::CMPMODE;
using AscendC::SELMODE;

namespace {

// NaN is none of the three, so it gives 0 in every mode, NE too.
constexpr int kLess = 1, kGreater = 2, kEqual = 4;
// In the order of CMPMODE.
constexpr int kAccepted[] = {kLess,          kGreater,          kEqual,
                             kLess | kEqual, kGreater | kEqual, kLess | kGreater};

template <class T>
void compare_lanes(uint8_t* dst, const uint8_t* a, const uint8_t* b, int accepted) {
  for (size_t byte = 0; byte < kRepeatBytes / sizeof(T) / 8; ++byte) {
    int bits = 0, shadow = 0;
    for (int bit = 0; bit < 8; ++bit, a += sizeof(T), b += sizeof(T)) {
      auto x = widen(load<T>(a)), y = widen(load<T>(b));
      int relation = (x < y) * kLess | (x > y) * kGreater | (x == y) * kEqual;
      bits |= ((relation & accepted) != 0) << bit;
      shadow |= ((load<Bits<T>>(a + kShadow) | load<Bits<T>>(b + kShadow)) != 0) << bit;
    }
    dst[byte] = bits;
    dst[kShadow + byte] = shadow;
  }
}

template <class U>
void select_lanes(uint8_t* dst, const uint8_t* mask, const uint8_t* a, const uint8_t* b,
                  int64_t lanes) {
  const uint8_t* sources[] = {b, a};
  for (int64_t lane = 0; lane < lanes; ++lane, dst += sizeof(U)) {
    const uint8_t* chosen = sources[mask[lane >> 3] >> (lane & 7) & 1] + lane * sizeof(U);
    U undecided = -(mask[kShadow + (lane >> 3)] >> (lane & 7) & 1);
    store<U>(dst + kShadow, load<U>(chosen + kShadow) | undecided);
    store(dst, load<U>(chosen));
  }
}

}  // namespace

void compare(const Local& dst, const Local& src0, const Local* src1, const void* scalar,
             CMPMODE mode, int64_t count) {
  Core& core = enter(src1 ? "Compare" : "CompareScalar");
  if (!src1 || dst.type != Type::kInt8) check_type(Types<uint8_t>{}, dst.type);
  if (src0.type == Type::kInt32 && mode != CMPMODE::EQ) {
    refuse(Rule::kDtype, "it takes int32_t with EQ only");
  }
  with_type(Types<half, float, int32_t>{}, src0.type, [&](auto zero) {
    using T = decltype(zero);
    Shape shape = Shape::counted(core, count, kRepeatBytes / sizeof(T));
    if (count % shape.lanes) {
      refuse(Rule::kLength, "count is %ld, and the lanes after a multiple of %ld are skipped",
             count, shape.lanes);
    }
    Operand mask = Operand::bit_mask("dst", dst, shape);
    Operand a = Operand::dense("src0", src0, shape, Sharing::kNothing);
    Operand b = src1 ? Operand::dense("src1", *src1, shape, Sharing::kNothing)
                     : Operand::scalar(core, src0.type, scalar);
    issue_vector(core, shape, mask, {a, b});
    for (int64_t i = 0; i < shape.repeats; ++i) {
      compare_lanes<T>(core.ub + mask.at(i), core.ub + a.at(i), core.ub + b.at(i),
                       kAccepted[static_cast<int>(mode)]);
    }
  });
}

void select(const Local& result, const Local& bits, const Local& src0, const Local* src1,
            const void* scalar, SELMODE mode, int64_t count) {
  Core& core = enter("Select");
  check_type(Types<uint8_t, uint16_t, uint32_t, uint64_t>{}, bits.type);
  if (mode != (src1 ? SELMODE::VSEL_TENSOR_TENSOR_MODE : SELMODE::VSEL_TENSOR_SCALAR_MODE)) {
    refuse(Rule::kField, "selMode does not suit a %s src1", src1 ? "tensor" : "scalar");
  }
  with_type(Floats{}, result.type, [&](auto zero) {
    using U = Bits<decltype(zero)>;
    Shape shape = Shape::counted(core, count, kRepeatBytes / sizeof(U));
    Operand dst = Operand::dense("dst", result, shape), a = Operand::dense("src0", src0, shape);
    Operand mask = Operand::bit_mask("selMask", bits, shape);
    Operand b =
        src1 ? Operand::dense("src1", *src1, shape) : Operand::scalar(core, src0.type, scalar);
    issue_vector(core, shape, dst, {mask, a, b});
    for (int64_t i = 0; i < shape.repeats; ++i) {
      select_lanes<U>(core.ub + dst.at(i), core.ub + mask.at(i), core.ub + a.at(i),
                      core.ub + b.at(i), shape.lanes_in(i));
    }
  });
}

}  // namespace mfusion::model
