#include "device.h"

namespace mfusion {

Device::Device(Fields fields)
    : name_(fields.object()),
      dlpack_type_(fields.integer()),
      index_object_(fields.object()),
      index_(to_integer(index_object_)),
      allocator_(fields.object()),
      enter_(fields.object()),
      leave_(fields.object()),
      stream_of_(fields.object()),
      format_of_(fields.object()),
      plain_formats_(fields.integers()) {}

bool Device::has_plain_format(PyObject* tensor) const {
  if (format_of_ == Py_None) return true;
  const int64_t format = to_integer(call(format_of_, tensor).get());
  return std::count(plain_formats_.begin(), plain_formats_.end(), format) != 0;
}

void* Device::current_stream() const {
  void* stream = PyLong_AsVoidPtr(call(stream_of_, index_object_).get());
  if (!stream && PyErr_Occurred()) throw PythonError{};
  return stream;
}

void CurrentDevice::enter(const Device& device) {
  Ref previous = call(device.enter_, device.index_object_);
  const int64_t index = to_integer(previous.get());
  if (index == device.index_ || index < 0) return;  // a new thread may have had no device
  leave_ = device.leave_;
  previous_ = std::move(previous);
}

void CurrentDevice::leave() {
  clean_up([&] { call(leave_, previous_); });
}

}  // namespace mfusion
