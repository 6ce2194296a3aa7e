// Reading, allocating and viewing PyTorch tensors.
#pragma once

#include "device.h"
#include "torch_api.h"

namespace mfusion {

// False for what is not a tensor, and for a tensor without strided memory, such as a sparse one.
bool try_describe(PyObject* object, dlpack::Tensor& description);

// `label` names the object in the error.
dlpack::Tensor describe(PyObject* object, const std::string& label);

struct Allocation {
  Ref tensor;
  char* data;
};

// A tensor from PyTorch's allocator: on `device`, which must be current, or else on the host.
Allocation allocate(PyObject* shape, PyObject* strides, PyObject* dtype,
                    const Device* device = nullptr);

dlpack::DataType to_dlpack(PyObject* dtype);

// A view that PyTorch knows as one. `offset` counts from the first element of `base`.
Ref make_view(PyObject* base, PyObject* shape, PyObject* strides, int64_t offset);

}  // namespace mfusion
