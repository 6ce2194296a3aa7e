#include "tensor.h"

namespace mfusion {

bool try_describe(PyObject* object, dlpack::Tensor& description) {
  if (!PyObject_TypeCheck(object, torch.tensor_type)) return false;
  if (torch.exchange->describe(object, &description) == 0) return true;
  PyErr_Clear();
  return false;
}

dlpack::Tensor describe(PyObject* object, const std::string& label) {
  dlpack::Tensor description;
  if (try_describe(object, description)) return description;
  if (!PyObject_TypeCheck(object, torch.tensor_type)) {
    fail(PyExc_TypeError, label + " must be a tensor, not " + Py_TYPE(object)->tp_name);
  }
  fail(PyExc_RuntimeError, label + " must be a strided tensor in memory, but has device " +
                               to_text(attribute(object, "device").get()) + ", layout " +
                               to_text(attribute(object, "layout").get()) + " and dtype " +
                               to_text(attribute(object, "dtype").get()));
}

Allocation allocate(PyObject* shape, PyObject* strides, PyObject* dtype, const Device* device) {
  Ref tensor = call(device ? device->allocator() : torch.empty_strided_cpu, shape, strides, dtype);
  dlpack::Tensor description;
  if (torch.exchange->describe(tensor.get(), &description) != 0) throw PythonError{};
  return {std::move(tensor), description.first_byte()};
}

dlpack::DataType to_dlpack(PyObject* dtype) {
  const Ref no_axes = Ref::own(PyTuple_New(0));
  return describe(allocate(no_axes.get(), no_axes.get(), dtype).tensor.get(), "a scalar").dtype;
}

Ref make_view(PyObject* base, PyObject* shape, PyObject* strides, int64_t offset) {
  offset += to_integer(call(torch.storage_offset, base).get());
  return call(torch.as_strided, base, shape, strides, from_integer(offset));
}

}  // namespace mfusion
