#include "torch_api.h"

#include <dlfcn.h>

namespace mfusion {

TorchApi torch;

namespace {

const dlpack::ExchangeApi* find_exchange_api(PyObject* tensor_type) {
  const Ref capsule = attribute(tensor_type, "__dlpack_c_exchange_api__");
  auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (!api) throw PythonError{};
  while (api && api->major_version != dlpack::kMajorVersion) api = api->older;
  if (!api || !api->describe) {
    fail(PyExc_ImportError, "mfusion needs version 1 of DLPack's exchange API from PyTorch");
  }
  return api;
}

template <typename Function>
bool find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

// Searching from PyTorch's extension finds its runtime even if the process holds another one.
// LLVM's and Intel's runtimes export GNU's entry points too.
void find_openmp(PyObject* extension_path) {
  const Ref path = Ref::own(PyUnicode_EncodeFSDefault(extension_path));
  void* library = dlopen(PyBytes_AS_STRING(path.get()), RTLD_LAZY | RTLD_NOLOAD);
  if (library && find_symbol(library, "GOMP_barrier", torch.openmp.barrier) &&
      find_symbol(library, "omp_get_thread_num", torch.openmp.thread_number) &&
      find_symbol(library, "omp_get_num_threads", torch.openmp.team_size)) {
    find_symbol(library, "GOMP_parallel", torch.openmp.parallel);
  }
}

}  // namespace

void load_torch_api() {
  const Ref package = Ref::own(PyImport_ImportModule("torch"));
  const Ref internals = Ref::own(PyImport_ImportModule("mfusion_backend.torch_internals"));
  const Ref tensor = attribute(package.get(), "Tensor");
  const auto keep = [](const Ref& owner, const char* name) {
    return attribute(owner.get(), name).release();
  };

  torch.exchange = find_exchange_api(tensor.get());
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(keep(package, "Tensor"));
  torch.parameter_type =
      reinterpret_cast<PyTypeObject*>(keep(attribute(package.get(), "nn"), "Parameter"));
  torch.uint8 = keep(package, "uint8");
  torch.empty_strided_cpu = keep(internals, "empty_strided_cpu");
  torch.reinterpret_tensor = keep(internals, "reinterpret_tensor");
  torch.get_num_threads = keep(package, "get_num_threads");
  torch.is_grad_enabled = keep(package, "is_grad_enabled");
  torch.set_grad_enabled = keep(internals, "set_grad_enabled");
  torch.is_any_autocast_enabled = keep(internals, "is_any_autocast_enabled");
  torch.disable_autocast = keep(internals, "DisableAutocast");
  torch.record_function = keep(internals, "RecordFunction");
  torch.profiler_state = keep(internals, "profiler_state");
  torch.profiler_flag = keep(internals, "PROFILER_FLAG");
  torch.as_strided = keep(tensor, "as_strided");
  torch.copy = keep(tensor, "copy_");
  torch.copy_to_overlapping =
      keep(Ref::own(PyImport_ImportModule("mfusion_backend.runtime.overlapping")), "try_copy");
  torch.detach = keep(tensor, "detach");
  torch.is_neg = keep(tensor, "is_neg");
  torch.is_zero_tensor = keep(internals, "is_zero_tensor");
  torch.storage_offset = keep(tensor, "storage_offset");
  torch.untyped_storage = keep(tensor, "untyped_storage");
  torch.view = keep(tensor, "view");
  find_openmp(attribute(internals.get(), "EXTENSION_PATH").get());
}

}  // namespace mfusion
