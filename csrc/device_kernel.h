// One launch of a compiled function on an accelerator. runtime/device_kernel.py describes these.
#pragma once

#include <memory>

#include "arguments.h"

namespace mfusion {

class DeviceKernel {
 public:
  static std::unique_ptr<DeviceKernel> parse(Fields fields);

  virtual ~DeviceKernel() = default;

  // Puts the kernel on the device's current stream, unless it has no blocks.
  void run(const Operands& operands, const Device& device) const;

 protected:
  explicit DeviceKernel(Fields& fields);

  virtual void launch(const Operands& operands, uint32_t blocks, void* stream) const = 0;
  [[noreturn]] void raise(const std::string& reason) const;

  std::string name_;
  Arguments arguments_;

 private:
  SizeIndex blocks_;
};

std::unique_ptr<DeviceKernel> make_cuda_kernel(Fields fields);
std::unique_ptr<DeviceKernel> make_ascend_kernel(Fields fields);
std::unique_ptr<DeviceKernel> make_delegated_kernel(Fields fields);

}  // namespace mfusion
