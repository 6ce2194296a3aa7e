// The accelerator that a program runs on, through the builtins that runtime/device.py names.
#pragma once

#include "fields.h"

namespace mfusion {

class Device {
 public:
  explicit Device(Fields fields);

  PyObject* name() const { return name_; }
  // Takes a shape, strides and a dtype, and allocates on the current device.
  PyObject* allocator() const { return allocator_; }
  bool holds(int32_t dlpack_type, int32_t index) const {
    return dlpack_type == dlpack_type_ && index == index_;
  }

  // False for a tensor that the vendor's library keeps in a blocked format of its own, which its
  // strides do not describe.
  bool has_plain_format(PyObject* tensor) const;
  void* current_stream() const;

 private:
  friend class CurrentDevice;

  PyObject* name_;
  int64_t dlpack_type_;
  PyObject* index_object_;
  int64_t index_;
  PyObject* allocator_;
  PyObject* enter_;  // makes a device current, and returns the one that was
  PyObject* leave_;  // the same, without creating a context on a device that has none
  PyObject* stream_of_;
  PyObject* format_of_;  // or None
  std::vector<int64_t> plain_formats_;
};

// Makes a device current on this thread while it lives. A null device stands for the host.
class CurrentDevice {
 public:
  explicit CurrentDevice(const Device* device) {
    if (device) enter(*device);
  }
  ~CurrentDevice() {
    if (previous_) leave();
  }

 private:
  void enter(const Device& device);
  void leave();

  PyObject* leave_ = nullptr;
  Ref previous_;
};

}  // namespace mfusion
