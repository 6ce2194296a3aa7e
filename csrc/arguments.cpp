#include "arguments.h"

#include <cmath>
#include <cstring>

namespace mfusion {
namespace {

template <typename Value>
Value read(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

template <typename Value>
void write(char* address, Value value) {
  std::memcpy(address, &value, sizeof(value));
}

double from_fp16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                           : exponent == 0 ? std::ldexp(fraction, -24)
                                           : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

double from_bf16(uint16_t bits) {
  const uint32_t widened = uint32_t{bits} << 16;
  return read<float>(&widened);
}

}  // namespace

Arguments::Type Arguments::parse_type(Fields& fields) {
  return fields.choice<Type>(
      {"i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "fp16", "bf16", "fp32", "fp64"});
}

Arguments::Item::Item(Fields fields)
    : source(fields.choice<Source>({"address", "size", "host_scalar"})),
      index(fields.integer()),
      stored(parse_type(fields)),
      passed(parse_type(fields)) {}

Arguments::Arguments(const std::string& kernel, Fields& fields)
    : kernel_(kernel), items_(fields.records<Item>()) {
  for (Item& item : items_) {
    const Type type = item.passed;
    const size_t bytes = type == Type::kI64 || type == Type::kU64 || type == Type::kFp64 ? 8 : 4;
    item.offset = (packed_bytes_ + bytes - 1) / bytes * bytes;
    packed_bytes_ = item.offset + bytes;
  }
}

Arguments::Number Arguments::load(Type type, const void* address) {
  switch (type) {
    case Type::kI8:
      return {false, read<int8_t>(address), 0};
    case Type::kI16:
      return {false, read<int16_t>(address), 0};
    case Type::kI32:
      return {false, read<int32_t>(address), 0};
    case Type::kI64:
    case Type::kU64:
      return {false, read<int64_t>(address), 0};
    case Type::kU8:
      return {false, read<uint8_t>(address), 0};
    case Type::kU16:
      return {false, read<uint16_t>(address), 0};
    case Type::kU32:
      return {false, read<uint32_t>(address), 0};
    case Type::kFp16:
      return {true, 0, from_fp16(read<uint16_t>(address))};
    case Type::kBf16:
      return {true, 0, from_bf16(read<uint16_t>(address))};
    case Type::kFp32:
      return {true, 0, read<float>(address)};
    case Type::kFp64:
      return {true, 0, read<double>(address)};
  }
  __builtin_unreachable();
}

Arguments::Number Arguments::value_of(const Item& item, const Operands& operands) const {
  if (item.source == Source::kHostScalar) return load(item.stored, operands.buffers[item.index]);
  if (item.source == Source::kAddress) {
    return {false, reinterpret_cast<intptr_t>(operands.buffers[item.index]), 0};
  }
  const int64_t size = operands.sizes[item.index];
  if (item.passed == Type::kI32 && size != static_cast<int32_t>(size)) {
    fail(PyExc_OverflowError,
         "kernel " + kernel_ + " takes 32-bit sizes, but was given " + std::to_string(size));
  }
  return {false, size, 0};
}

void Arguments::pack(const Operands& operands, char* packed) const {
  std::memset(packed, 0, packed_bytes_);
  for (const Item& item : items_) {
    char* place = packed + item.offset;
    const Number number = value_of(item, operands);
    switch (item.passed) {
      case Type::kI64:
      case Type::kU64:
        write(place, number.integer);
        break;
      case Type::kFp64:
        write(place, number.as<double>());
        break;
      case Type::kFp32:
        write(place, number.as<float>());
        break;
      case Type::kFp16:
      case Type::kBf16:  // only ever from a tensor of the same type
        write(place, read<uint16_t>(operands.buffers[item.index]));
        break;
      default:
        write(place, static_cast<uint32_t>(number.integer));
    }
  }
}

Ref Arguments::box(size_t position, const Operands& operands) const {
  const Item& item = items_[position];
  const Number number = value_of(item, operands);
  if (number.is_real) return Ref::own(PyFloat_FromDouble(number.real));
  if (item.passed == Type::kU64) return Ref::own(PyLong_FromUnsignedLongLong(number.integer));
  return from_integer(number.integer);
}

}  // namespace mfusion
