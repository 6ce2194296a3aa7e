// Launches a Triton kernel through ACL, whose entry points runtime/ascend.py finds.
#include "device_kernel.h"
#include "task_queue.h"

namespace mfusion {
namespace {

class AscendKernel final : public DeviceKernel {
 public:
  explicit AscendKernel(Fields fields)
      : DeviceKernel(fields),
        launch_kernel_(fields.address<LaunchKernel>()),
        queue_(fields),
        function_(fields.address<void>()) {}

 private:
  using LaunchKernel = int(void* function, uint32_t blocks, void* stream, void* configuration,
                           void* arguments, size_t bytes, void* placeholders, size_t count);

  void launch(const Operands& operands, uint32_t blocks, void* stream) const override {
    std::vector<char> packed(arguments_.packed_bytes());
    arguments_.pack(operands, packed.data());
    queue_.submit(name_, [launch_kernel = launch_kernel_, function = function_, blocks, stream,
                          packed = std::move(packed)]() mutable {
      return launch_kernel(function, blocks, stream, nullptr, packed.data(), packed.size(), nullptr,
                           0);
    });
  }

  LaunchKernel* launch_kernel_;
  TaskQueue queue_;
  void* function_;
};

}  // namespace

std::unique_ptr<DeviceKernel> make_ascend_kernel(Fields fields) {
  return std::make_unique<AscendKernel>(fields);
}

}  // namespace mfusion
