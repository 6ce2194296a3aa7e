#include "ascendc_kernel.h"

#include "failures.h"
#include "tensor.h"

namespace mfusion {
namespace {

constexpr int64_t kWorkspaceAlignment = 512;

// PyTorch's allocator reuses the block, but promises no such alignment.
Allocation allocate_workspace(int64_t bytes, const Device* device) {
  if (bytes == 0) return {{}, nullptr};
  const long long padded = bytes + kWorkspaceAlignment - 1;
  const Ref shape = Ref::own(Py_BuildValue("(L)", padded));
  const Ref strides = Ref::own(Py_BuildValue("(i)", 1));
  Allocation block = allocate(shape.get(), strides.get(), torch.uint8, device);
  block.data += -reinterpret_cast<uintptr_t>(block.data) % kWorkspaceAlignment;
  return block;
}

}  // namespace

AscendCKernel::AscendCKernel(Fields fields)
    : name_(fields.text()),
      arguments_(name_, fields),
      tiling_bytes_(fields.address<decltype(mfusion_tiling_bytes)>()()),
      tile_(fields.address<decltype(mfusion_tile)>()),
      launch_(fields.address<decltype(mfusion_launch)>()),
      cores_(fields.integer()),
      destination_(Destination::parse(fields.tuple())) {}

void AscendCKernel::run(std::vector<void*> buffers, const Frame& frame) const {
  std::shared_ptr<const Tiled> tiled = tile({buffers.data(), frame.sizes});
  if (tiled->tiling()->launches == 0) return;
  const Allocation workspace = allocate_workspace(tiled->tiling()->workspace_bytes, frame.device);
  destination_->run(name_, {launch_, std::move(tiled), std::move(buffers), workspace.data, cores_},
                    frame);
}

std::shared_ptr<const Tiled> AscendCKernel::tile(const Operands& operands) const {
  SmallArray<int64_t, 64> values(arguments_.count());
  int64_t *const first = values.data(), *const end = first + arguments_.count();
  arguments_.pack(operands, reinterpret_cast<char*>(first));
  if (latest_ && std::equal(first, end, latest_->arguments.begin())) return latest_;

  auto tiled = std::make_shared<Tiled>();
  tiled->arguments.assign(first, end);
  tiled->words.resize((tiling_bytes_ + sizeof(int64_t) - 1) / sizeof(int64_t));
  if (!tile_(first, cores_, reinterpret_cast<MfusionTiling*>(tiled->words.data()))) {
    fail_to_launch(name_, "at these sizes, not even its smallest tile fits on chip");
  }
  return latest_ = std::move(tiled);
}

}  // namespace mfusion
