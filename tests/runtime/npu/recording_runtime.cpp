// Stands in for libascendcl.so and libtorch_npu.so. Like torch_npu, it runs tasks on a thread of
// its own; unlike it, only once the queue is drained, so that every launch is as late as can be.
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

// A function handle is the address of one of these.
using Kernel = int(const char* arguments, uint32_t blocks);

// Runs an Ascend C kernel, and returns the status of its launch.
using Chip = int(const char* name, void* kernel, const void* tiling, void* const* buffers,
                 void* workspace);

struct Record {
  void* stream;
  uint32_t blocks;
  bool was_queued;
  std::string name;
  std::string arguments;
};

std::vector<std::pair<std::string, std::function<int()>>> queue;
std::vector<Record> records;
std::string failure;
thread_local const std::string* running_task = nullptr;
thread_local int last_error = 0;
Chip* chip = nullptr;

}  // namespace

namespace at_npu::native {

struct OpCommand {
  static void RunOpApiV2(const std::string& name, const std::function<int()>& task, bool sync);
};

void OpCommand::RunOpApiV2(const std::string& name, const std::function<int()>& task, bool) {
  if (!failure.empty()) throw std::runtime_error(std::exchange(failure, ""));
  queue.emplace_back(name, std::move(const_cast<std::function<int()>&>(task)));
}

}  // namespace at_npu::native

extern "C" {

int aclrtLaunchKernelWithHostArgs(void* function, uint32_t blocks, void* stream, void*,
                                  void* arguments, size_t bytes, void*, size_t) {
  const char* packed = static_cast<const char*>(arguments);
  const bool was_queued = running_task != nullptr;
  records.push_back({stream, blocks, was_queued, was_queued ? *running_task : "", {packed, bytes}});
  return reinterpret_cast<Kernel*>(function)(packed, blocks);
}

int aclrtGetHardwareSyncAddr(void** address) {
  *address = reinterpret_cast<void*>(0xffff'0000'5000);
  return 0;
}

int aclrtGetLastError(int level) { return level == 0 ? std::exchange(last_error, 0) : 100000; }

// What follows is for the tests.

void launch_ascendc(void* kernel, const void* tiling, void* const* buffers, void* workspace,
                    void* stream) {
  const std::string name = running_task ? *running_task : "";
  records.push_back({stream, 0, running_task != nullptr, name, ""});
  if (const int status = chip(name.c_str(), kernel, tiling, buffers, workspace))
    last_error = status;
}

void set_chip(Chip* function) { chip = function; }
void set_last_error(int status) { last_error = status; }

void drain() {
  std::thread([] {
    for (const auto& [name, task] : std::exchange(queue, {})) {
      running_task = &name;
      if (const int status = task()) failure = name + " failed with " + std::to_string(status);
    }
  }).join();
}

void enqueue_eager_op(int (*op)()) { at_npu::native::OpCommand::RunOpApiV2("eager", op, false); }

using Reader = void(void* stream, uint32_t blocks, bool was_queued, const char* name,
                    const char* arguments, size_t bytes);

void take_records(Reader* read) {
  for (const Record& record : std::exchange(records, {})) {
    read(record.stream, record.blocks, record.was_queued, record.name.c_str(),
         record.arguments.data(), record.arguments.size());
  }
}

int kernel_add(const char* packed, uint32_t) {
  struct {
    void *sync, *locks, *workspace;
    float *x, *y, *out;
    int32_t n;
  } arguments;
  std::memcpy(&arguments, packed, sizeof(arguments));
  for (int i = 0; i < arguments.n; ++i) arguments.out[i] = arguments.x[i] + arguments.y[i];
  return 0;
}

int kernel_idle(const char*, uint32_t) { return 0; }
int kernel_refused(const char*, uint32_t) { return 507035; }
}
