// The last step of an Ascend C launch.
#include "ascendc/model/include/run.h"
#include "ascendc_kernel.h"
#include "task_queue.h"

namespace mfusion {
namespace {

class Npu final : public Destination {
 public:
  explicit Npu(Fields fields) : take_error_(fields.address<TakeError>()), queue_(fields) {}

  void run(const std::string& kernel, TiledLaunch launch, const Frame& frame) const override {
    void* stream = frame.device->current_stream();
    queue_.submit(kernel, [launch = std::move(launch), stream, take_error = take_error_] {
      // A `<<<>>>` launch returns nothing. It leaves its error in the thread, as all ACL calls do.
      take_error(kThreadLevel);
      launch.function(launch.tiled->tiling(), launch.buffers.data(), launch.workspace, stream);
      return take_error(kThreadLevel);
    });
  }

 private:
  using TakeError = int(int level);  // aclrtGetLastError, which also clears it
  static constexpr int kThreadLevel = 0;

  TakeError* take_error_;
  TaskQueue queue_;
};

class HostModel final : public Destination {
 public:
  explicit HostModel(Fields fields)
      : run_(fields.address<Run>()),
        describe_error_(fields.address<DescribeError>()),
        buffer_bytes_(fields.integers()),
        inputs_(fields.integer()),
        failures_(fields) {}

  void run(const std::string& kernel, TiledLaunch launch, const Frame& frame) const override {
    std::vector<int64_t> bytes;
    for (const SizeIndex size : buffer_bytes_) bytes.push_back(frame.sizes[size]);
    const int32_t outputs = static_cast<int32_t>(bytes.size()) - inputs_;
    const int32_t status = run_(launch.function, launch.tiled->tiling(), launch.buffers.data(),
                                bytes.data(), inputs_, outputs, launch.workspace, launch.cores);
    if (status == kRefused) {
      fail(PyExc_RuntimeError,
           "the host model refused kernel " + kernel + ": " + describe_error_());
    }
    if (status != 0) failures_.raise(kernel, status);
  }

 private:
  using Run = decltype(mfusion_model_run);
  using DescribeError = decltype(mfusion_model_error);
  static constexpr int32_t kRefused = -1;

  Run* run_;
  DescribeError* describe_error_;
  std::vector<SizeIndex> buffer_bytes_;
  int32_t inputs_;
  Failures failures_;
};

}  // namespace

std::unique_ptr<Destination> Destination::parse(Fields fields) {
  const std::string name = fields.text();
  if (name == "npu") return std::make_unique<Npu>(fields);
  if (name == "host_model") return std::make_unique<HostModel>(fields);
  fail(PyExc_TypeError, "malformed program: unknown " + name);
}

}  // namespace mfusion
