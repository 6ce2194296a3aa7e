// The parameters of one launch on a device, and where their values come from.
#pragma once

#include "fields.h"
#include "frame.h"

namespace mfusion {

// What a launch reads its arguments from.
struct Operands {
  void* const* buffers;
  const int64_t* sizes;
};

class Arguments {
 public:
  Arguments(const std::string& kernel, Fields& fields);

  size_t count() const { return items_.size(); }

  // When packed, each takes 4 or 8 bytes at a multiple of that, as Ascend kernels expect. CUDA
  // takes the address of each, and finds a narrower value in its low bytes.
  size_t packed_bytes() const { return packed_bytes_; }
  size_t offset(size_t position) const { return items_[position].offset; }
  void pack(const Operands& operands, char* packed) const;

  // One argument as a Python number.
  Ref box(size_t position, const Operands& operands) const;

 private:
  enum class Source { kAddress, kSize, kHostScalar };
  enum class Type { kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kFp16, kBf16, kFp32, kFp64 };

  struct Number {
    bool is_real;
    int64_t integer;
    double real;

    template <typename Target>
    Target as() const {
      return is_real ? static_cast<Target>(real) : static_cast<Target>(integer);
    }
  };

  struct Item {
    explicit Item(Fields fields);

    Source source;
    int64_t index;  // of a buffer or a size
    Type stored;    // the type of a host scalar's tensor
    Type passed;
    size_t offset = 0;
  };

  static Type parse_type(Fields& fields);
  static Number load(Type type, const void* address);
  Number value_of(const Item& item, const Operands& operands) const;

  std::string kernel_;
  std::vector<Item> items_;
  size_t packed_bytes_ = 0;
};

}  // namespace mfusion
