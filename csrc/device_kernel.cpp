#include "device_kernel.h"

#include "failures.h"

namespace mfusion {

std::unique_ptr<DeviceKernel> DeviceKernel::parse(Fields fields) {
  const std::string route = fields.text();
  if (route == "cuda") return make_cuda_kernel(fields);
  if (route == "ascend") return make_ascend_kernel(fields);
  if (route == "delegated") return make_delegated_kernel(fields);
  fail(PyExc_TypeError, "malformed program: unknown " + route);
}

DeviceKernel::DeviceKernel(Fields& fields)
    : name_(fields.text()), arguments_(name_, fields), blocks_(fields.integer()) {}

void DeviceKernel::run(const Operands& operands, const Device& device) const {
  const int64_t blocks = operands.sizes[blocks_];
  if (blocks <= 0) return;
  if (blocks > INT32_MAX) raise("a grid of " + std::to_string(blocks) + " is too large");
  launch(operands, static_cast<uint32_t>(blocks), device.current_stream());
}

void DeviceKernel::raise(const std::string& reason) const { fail_to_launch(name_, reason); }

}  // namespace mfusion
