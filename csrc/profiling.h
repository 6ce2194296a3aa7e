#pragma once

#include "torch_api.h"

namespace mfusion {

// An event of PyTorch's profiler, which lasts while this lives. With no profiler running, it costs
// one look-up in a dict.
class ProfiledScope {
 public:
  explicit ProfiledScope(PyObject* name) {
    if (PyDict_GetItem(torch.profiler_state, torch.profiler_flag) != Py_True) return;
    Ref event = call(torch.record_function, name);
    call(attribute(event.get(), "__enter__").get());
    event_ = std::move(event);
  }

  ~ProfiledScope() {
    if (!event_) return;
    clean_up([&] { call(attribute(event_.get(), "__exit__").get(), Py_None, Py_None, Py_None); });
  }

 private:
  Ref event_;
};

}  // namespace mfusion
