// The part of DLPack's ABI (major version 1) that the launcher uses.
#pragma once

#include <cstdint>

namespace mfusion::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;

  int64_t bytes() const { return (bits * lanes + 7) / 8; }
  bool operator==(const DataType& other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

// `shape` and `strides` point into the PyTorch tensor, and last until it is changed or freed.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  DataType dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  char* first_byte() const { return static_cast<char*>(data) + byte_offset; }
  bool is_empty() const {
    for (int axis = 0; axis < rank; ++axis) {
      if (shape[axis] == 0) return true;
    }
    return false;
  }
};

struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* owning_conversions[3];
  // Returns 0, or sets a Python error.
  int (*describe)(void* python_tensor, Tensor* description);
};

}  // namespace mfusion::dlpack
