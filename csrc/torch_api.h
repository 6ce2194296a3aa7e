// All that the launcher uses of PyTorch. It is found at import, so nothing links to libtorch.
#pragma once

#include "cpython.h"
#include "dlpack.h"

namespace mfusion {

// These references are held until the process ends.
struct TorchApi {
  const dlpack::ExchangeApi* exchange;
  PyTypeObject* tensor_type;
  PyTypeObject* parameter_type;
  PyObject* uint8;

  PyObject* empty_strided_cpu;
  PyObject* reinterpret_tensor;
  PyObject* get_num_threads;
  PyObject* is_grad_enabled;
  PyObject* set_grad_enabled;
  PyObject* is_any_autocast_enabled;
  PyObject* disable_autocast;
  PyObject* record_function;
  PyObject* profiler_state;  // a dict, in which `profiler_flag` says whether a profiler runs
  PyObject* profiler_flag;

  // Methods of Tensor.
  PyObject* as_strided;
  PyObject* copy;
  PyObject* copy_to_overlapping;
  PyObject* detach;
  PyObject* is_neg;
  PyObject* is_zero_tensor;
  PyObject* storage_offset;
  PyObject* untyped_storage;
  PyObject* view;

  // PyTorch's own OpenMP runtime; `parallel` is null if it has none.
  struct {
    void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
    void (*barrier)();
    int (*thread_number)();
    int (*team_size)();
  } openmp;
};

extern TorchApi torch;

void load_torch_api();

}  // namespace mfusion
