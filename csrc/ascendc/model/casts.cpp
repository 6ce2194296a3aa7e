// Cast. Results that are integers saturate, and NaN gives 0.
#include <limits>

#include "numbers.h"
#include "operands.h"

namespace mfusion::model {

using AscendC::RoundMode;

namespace {

float round_to_integer(float value, RoundMode mode) {
  switch (mode) {
    case RoundMode::CAST_FLOOR:
      return __builtin_floorf(value);
    case RoundMode::CAST_CEIL:
      return __builtin_ceilf(value);
    case RoundMode::CAST_ROUND:
      return __builtin_roundf(value);
    case RoundMode::CAST_TRUNC:
      return __builtin_truncf(value);
    default:
      return __builtin_rintf(value);
  }
}

// An int64_t too long for a double keeps a sticky bit, so that it still rounds to the same float.
template <class T>
double as_double(T value) {
  if constexpr (std::is_same_v<T, int64_t>) {
    bool is_long = value > int64_t{1} << 53 || value < -(int64_t{1} << 53);
    if (is_long && (value & 0x7ff)) value = (value & ~0x7ff) | 0x800;
  }
  return static_cast<double>(value);
}

// Corrects the nearest result for a directed mode. Adjacent floats of a sign have adjacent bits.
template <class To>
To redirect(To nearest, double exact, RoundMode mode) {
  auto magnitude = [](Bits<To> bits) { return __builtin_fabs(widen(from_bits<To>(bits))); };
  double size = __builtin_fabs(exact);
  Bits<To> bits = bits_of(nearest);
  if (size != size || magnitude(bits) == size) return nearest;
  Bits<To> inward = bits - (magnitude(bits) > size), outward = inward + 1;
  bool tie = size - magnitude(inward) == magnitude(outward) - size;
  switch (mode) {
    case RoundMode::CAST_FLOOR:
      return from_bits<To>(exact < 0 ? outward : inward);
    case RoundMode::CAST_CEIL:
      return from_bits<To>(exact < 0 ? inward : outward);
    case RoundMode::CAST_ROUND:
      return tie ? from_bits<To>(outward) : nearest;
    case RoundMode::CAST_ODD:
      return from_bits<To>(inward | 1);
    default:
      return from_bits<To>(inward);
  }
}

template <class To, class From>
To convert(From from, RoundMode mode) {
  auto value = widen(from);
  if constexpr (std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if constexpr (!std::is_integral_v<From>)
      value = value != value ? 0 : round_to_integer(value, mode);
    using Wide = std::common_type_t<decltype(value), To>;
    if (value >= static_cast<Wide>(Limits::max())) return Limits::max();
    return value <= static_cast<Wide>(Limits::min()) ? Limits::min() : static_cast<To>(value);
  } else if constexpr (std::is_same_v<To, From>) {
    return round_to_integer(value, mode) + 0.0f;  // the chip turns -0 into +0
  } else {
    To nearest = narrow<To>(value);
    return mode <= RoundMode::CAST_RINT ? nearest : redirect(nearest, as_double(value), mode);
  }
}

template <class To, class From>
void convert_lanes(uint8_t* dst, const uint8_t* src, int64_t count, RoundMode mode) {
  for (int64_t i = 0; i < count; ++i) {
    bool undefined = load<Bits<From>>(src + kShadow + i * sizeof(From));
    store(dst + kShadow + i * sizeof(To), static_cast<Bits<To>>(undefined ? -1 : 0));
  }
  auto convert_all = [&](RoundMode rounding) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) {
      store(dst + i * sizeof(To), convert<To>(load<From>(src + i * sizeof(From)), rounding));
    }
  };
  // With a constant mode, the usual loop has no branch on it.
  mode <= RoundMode::CAST_RINT ? convert_all(RoundMode::CAST_RINT) : convert_all(mode);
}

// A bit for each RoundMode.
constexpr int kNone = 0b1, kRounding = 0b111110, kOdd = 0b1000000;
constexpr const char* kModeNames[] = {"NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"};

struct Conversion {
  Type from, to;
  int modes;
  void (*loop)(uint8_t*, const uint8_t*, int64_t, RoundMode);
};

template <class From, class To>
constexpr Conversion conversion(int modes) {
  return {kTypeOf<From>, kTypeOf<To>, modes, convert_lanes<To, From>};
}

constexpr Conversion kConversions[] = {
    conversion<float, half>(kRounding | kOdd | kNone),
    conversion<float, bfloat16_t>(kRounding),
    conversion<float, float>(kRounding),
    conversion<float, int16_t>(kRounding),
    conversion<float, int32_t>(kRounding),
    conversion<float, int64_t>(kRounding),
    conversion<half, float>(kNone),
    conversion<half, int8_t>(kRounding | kNone),
    conversion<half, uint8_t>(kRounding | kNone),
    conversion<half, int16_t>(kRounding),
    conversion<half, int32_t>(kRounding),
    conversion<bfloat16_t, float>(kNone),
    conversion<bfloat16_t, int32_t>(kRounding),
    conversion<int8_t, half>(kNone),
    conversion<uint8_t, half>(kNone),
    conversion<int16_t, half>(kRounding | kNone),
    conversion<int16_t, float>(kNone),
    conversion<int32_t, float>(kRounding | kNone),
    conversion<int32_t, int16_t>(kNone),
    conversion<int32_t, int64_t>(kNone),
    conversion<int64_t, int32_t>(kNone),
    conversion<int64_t, float>(kRounding),
};

}  // namespace

void cast(const Local& dst, const Local& src, RoundMode mode, int64_t count) {
  Core& core = enter("Cast");
  for (const Conversion& entry : kConversions) {
    if (entry.from != src.type || entry.to != dst.type ||
        !(entry.modes >> static_cast<int>(mode) & 1))
      continue;
    int64_t to = size_of(dst.type), from = size_of(src.type);
    Shape shape = Shape::counted(core, count, kRepeatBytes / std::max(to, from));
    // Widening in place would overwrite what later repeats read.
    Sharing sharing = to > from ? Sharing::kNothing : Sharing::kInPlace;
    if (issue_vector(core, shape, Operand::dense("dst", dst, shape),
                     {Operand::dense("src", src, shape, sharing)})) {
      entry.loop(core.ub + dst.address, core.ub + src.address, count, mode);
    }
    return;
  }
  refuse(Rule::kDtype, "it does not take %s to %s with CAST_%s", name_of(src.type),
         name_of(dst.type), kModeNames[static_cast<int>(mode)]);
}

uint16_t half_bits(float value) { return narrow<half>(value).bits; }
uint16_t bfloat16_bits(float value) { return narrow<bfloat16_t>(value).bits; }
float half_value(uint16_t bits) { return widen(from_bits<half>(bits)); }

}  // namespace mfusion::model
