// The dtype, shape and strides that kernels were compiled for, and how a tensor is held to them.
#pragma once

#include "dlpack.h"
#include "fields.h"
#include "frame.h"

namespace mfusion {

class Layout {
 public:
  explicit Layout(Fields fields);

  // Points `cell.data` at the tensor's values in this layout, copying them if need be. Raises if
  // the tensor differs in more than its strides and alignment.
  void enforce(Cell& cell, Frame& frame) const;

 private:
  const Device* device_in(const Frame& frame) const { return on_device_ ? frame.device : nullptr; }
  void check(PyObject* object, const dlpack::Tensor& tensor, const Frame& frame) const;
  bool has_strides(const dlpack::Tensor& tensor, const int64_t* sizes) const;
  void make_stand_in(Cell& cell, Frame& frame) const;
  void realign(Cell& cell, Frame& frame) const;
  [[noreturn]] void reject(const char* property, PyObject* found, PyObject* planned) const;

  std::string label_;
  PyObject* dtype_;
  dlpack::DataType dlpack_dtype_;
  std::vector<SizeIndex> shape_;
  std::vector<SizeIndex> strides_;
  bool on_device_;
  uintptr_t alignment_;  // in bytes, a power of two
  bool is_foreign_;      // others can see the tensor, and every update is written back to it
};

}  // namespace mfusion
