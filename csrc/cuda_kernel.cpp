// Launches through the CUDA driver, whose entry points runtime/cuda.py finds.
#include "device_kernel.h"

namespace mfusion {
namespace {

class CudaKernel final : public DeviceKernel {
 public:
  explicit CudaKernel(Fields fields)
      : DeviceKernel(fields),
        launch_kernel_(fields.address<LaunchKernel>()),
        get_context_(fields.address<GetContext>()),
        set_context_(fields.address<SetContext>()),
        get_error_string_(fields.address<GetErrorString>()),
        context_(fields.address<void>()),
        function_(fields.address<void>()),
        threads_(fields.integer()),
        shared_bytes_(fields.integer()) {}

 private:
  using LaunchKernel = int(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                           unsigned block_x, unsigned block_y, unsigned block_z,
                           unsigned shared_bytes, void* stream, void** parameters, void** extra);
  using GetContext = int(void** context);
  using SetContext = int(void* context);
  using GetErrorString = int(int status, const char** text);

  void launch(const Operands& operands, uint32_t blocks, void* stream) const override {
    SmallArray<uint64_t, 64> storage(arguments_.count());
    SmallArray<void*, 64> parameters(arguments_.count());
    char* packed = reinterpret_cast<char*>(storage.data());
    arguments_.pack(operands, packed);
    for (size_t i = 0; i < arguments_.count(); ++i) parameters[i] = packed + arguments_.offset(i);

    // A thread whose allocations all came from PyTorch's cache has no context yet.
    void* current = nullptr;
    check(get_context_(&current));
    if (!current) check(set_context_(context_));
    check(launch_kernel_(function_, blocks, 1, 1, threads_, 1, 1, shared_bytes_, stream,
                         parameters.data(), nullptr));
  }

  void check(int status) const {
    if (status == 0) return;
    const char* text = nullptr;
    get_error_string_(status, &text);
    raise("CUDA error " + std::to_string(status) + ": " + (text ? text : "unknown"));
  }

  LaunchKernel* launch_kernel_;
  GetContext* get_context_;
  SetContext* set_context_;
  GetErrorString* get_error_string_;
  void* context_;
  void* function_;
  unsigned threads_;
  unsigned shared_bytes_;
};

}  // namespace

std::unique_ptr<DeviceKernel> make_cuda_kernel(Fields fields) {
  return std::make_unique<CudaKernel>(fields);
}

}  // namespace mfusion
