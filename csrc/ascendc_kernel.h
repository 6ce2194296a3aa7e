// Tiles and launches a compiled Ascend C kernel. runtime/ascendc/kernel.py describes these.
#pragma once

#include <memory>

#include "arguments.h"
#include "ascendc/support/abi.h"

namespace mfusion {

// What the kernel's tiling function made of one set of arguments.
struct Tiled {
  const MfusionTiling* tiling() const {
    return reinterpret_cast<const MfusionTiling*>(words.data());
  }

  std::vector<int64_t> arguments;
  std::vector<int64_t> words;
};

// One launch, with all that it needs.
struct TiledLaunch {
  decltype(mfusion_launch)* function;
  std::shared_ptr<const Tiled> tiled;
  std::vector<void*> buffers;
  void* workspace;
  int32_t cores;
};

// Where kernels run: on an NPU, or on the host model.
class Destination {
 public:
  static std::unique_ptr<Destination> parse(Fields fields);

  virtual ~Destination() = default;
  virtual void run(const std::string& kernel, TiledLaunch launch, const Frame& frame) const = 0;
};

class AscendCKernel {
 public:
  explicit AscendCKernel(Fields fields);

  void run(std::vector<void*> buffers, const Frame& frame) const;

 private:
  std::shared_ptr<const Tiled> tile(const Operands& operands) const;

  std::string name_;
  Arguments arguments_;
  int64_t tiling_bytes_;
  decltype(mfusion_tile)* tile_;
  decltype(mfusion_launch)* launch_;
  int32_t cores_;
  std::unique_ptr<Destination> destination_;
  // The GIL guards this pointer. What it points to never changes, so queued launches share it.
  mutable std::shared_ptr<const Tiled> latest_;
};

}  // namespace mfusion
