// The arithmetic of one lane.
#pragma once

#include <cstring>
#include <type_traits>

#include "include/api/calls.h"

namespace mfusion::model {

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// The unsigned integer as wide as T.
template <class T>
using Bits =
    std::conditional_t<sizeof(T) == 1, uint8_t,
                       std::conditional_t<sizeof(T) == 2, uint16_t,
                                          std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

template <class T>
Bits<T> bits_of(T value) {
  return load<Bits<T>>(&value);
}

template <class T>
T from_bits(Bits<T> bits) {
  return load<T>(&bits);
}

// The value that a lane computes with: float for the 16-bit floats.
template <class T>
T widen(T value) {
  return value;
}

inline float widen(bfloat16_t value) { return AscendC::ToFloat(value); }

inline float widen(half value) {
  uint32_t magnitude = value.bits & 0x7fff;
  uint32_t bits = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  if (magnitude < 0x400) bits = bits_of(static_cast<float>(magnitude) * 0x1p-24f);
  return from_bits<float>(bits | uint32_t{value.bits & 0x8000u} << 16);
}

// Rounds to the nearest T, ties to even. Integers wrap.
template <class T, class Wide>
T narrow(Wide value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value);
  } else {
    uint32_t bits = bits_of(static_cast<float>(value));
    uint32_t magnitude = bits & 0x7fffffff, result;
    if constexpr (std::is_same_v<T, bfloat16_t>) {
      result = magnitude > 0x7f800000 ? 0x7fc0 : (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    } else if (magnitude >= 0x47800000) {
      result = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {
      // Near 0.5, a float's last place is that of a subnormal half.
      result = bits_of(from_bits<float>(magnitude) + 0.5f) - bits_of(0.5f);
    } else {
      result = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    return from_bits<T>(static_cast<uint16_t>(result | (bits >> 16 & 0x8000)));
  }
}

// Integers compute unsigned, where they wrap.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint32_t>(value);
  } else {
    return widen(value);
  }
}

template <class T>
T add(T a, T b) {
  return narrow<T>(wrapping(a) + wrapping(b));
}

// Both keep NaN, and take -0 to be less than +0.
template <class T>
T maximum(T a, T b) {
  auto x = widen(a), y = widen(b);
  return x == y ? from_bits<T>(bits_of(a) & bits_of(b)) : x > y || x != x ? a : b;
}

template <class T>
T minimum(T a, T b) {
  auto x = widen(a), y = widen(b);
  return x == y ? from_bits<T>(bits_of(a) | bits_of(b)) : x < y || x != x ? a : b;
}

template <class T>
T combine(Combine how, T a, T b) {
  return how == Combine::kSum ? add(a, b) : how == Combine::kMax ? maximum(a, b) : minimum(a, b);
}

}  // namespace mfusion::model
