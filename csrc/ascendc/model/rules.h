// How the model refuses a call.
#pragma once

#include "include/api/calls.h"

namespace mfusion::model {

enum class Rule {
  kAlignment,
  kCapacity,
  kBounds,
  kDtype,
  kField,
  kLength,
  kOverlap,
  kPoison,
  kHazard,
  kFlags,
  kQueue,
  kMode,
  kRace,
  kSyncAll,
  kTrap
};

// Ends the run. The message gains the names of the current call, its core and the rule.
[[noreturn]] void refuse(Rule rule, const char* format, ...) __attribute__((format(printf, 2, 3)));

inline void check_field(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    refuse(Rule::kField, "%s is %ld, outside %ld..%ld", name, value, low, high);
  }
}

struct TypeInfo {
  const char* name;
  int64_t size;
};

inline constexpr TypeInfo kTypes[] = {{"bool", 1},       {"int8_t", 1},   {"uint8_t", 1},
                                      {"int16_t", 2},    {"uint16_t", 2}, {"half", 2},
                                      {"bfloat16_t", 2}, {"int32_t", 4},  {"uint32_t", 4},
                                      {"float", 4},      {"int64_t", 8},  {"uint64_t", 8}};

inline int64_t size_of(Type type) { return kTypes[static_cast<int>(type)].size; }
inline const char* name_of(Type type) { return kTypes[static_cast<int>(type)].name; }

template <class... Ts>
struct Types {};

[[noreturn]] inline void refuse_type(Type type) {
  refuse(Rule::kDtype, "it does not take %s", name_of(type));
}

template <class... Ts>
void check_type(Types<Ts...>, Type type) {
  if (((type != kTypeOf<Ts>) && ...)) refuse_type(type);
}

// Calls `visit` with a value of the listed type that `type` names, or refuses.
template <class... Ts, class Visit>
void with_type(Types<Ts...>, Type type, Visit visit) {
  if (!((type == kTypeOf<Ts> && (visit(Ts{}), true)) || ...)) refuse_type(type);
}

using Floats = Types<half, float>;
using Numbers = Types<half, float, int16_t, int32_t>;
using Movable = Types<int16_t, uint16_t, half, bfloat16_t, int32_t, uint32_t, float>;
using Atomic = Types<int8_t, int16_t, int32_t, half, bfloat16_t, float>;

}  // namespace mfusion::model
