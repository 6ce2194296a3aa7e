// How a kernel's failure becomes a Python exception.
#pragma once

#include "fields.h"

namespace mfusion {

[[noreturn]] inline void fail_to_launch(const std::string& kernel, const std::string& reason) {
  fail(PyExc_RuntimeError, "kernel " + kernel + " could not be launched: " + reason);
}

// The errors that eager raises, for the checks inside a kernel.
class Failures {
 public:
  explicit Failures(Fields& fields) : items_(fields.records<Item>()) {}

  // `status` is 1 plus the position of the check that failed.
  [[noreturn]] void raise(const std::string& kernel, int32_t status) const {
    if (status < 1 || static_cast<size_t>(status) > items_.size()) {
      fail(PyExc_RuntimeError, "kernel " + kernel + " returned status " + std::to_string(status));
    }
    fail(items_[status - 1].type, items_[status - 1].message);
  }

 private:
  struct Item {
    explicit Item(Fields fields) : type(fields.object()), message(fields.text()) {}

    PyObject* type;
    std::string message;
  };

  std::vector<Item> items_;
};

}  // namespace mfusion
