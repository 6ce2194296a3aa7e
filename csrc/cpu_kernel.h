// Runs a generated CPU kernel: inline if it is small, else on PyTorch's OpenMP threads.
#pragma once

#include "failures.h"
#include "frame.h"

namespace mfusion {

class CpuKernel {
 public:
  explicit CpuKernel(Fields fields);

  void run(void* const* buffers, const int64_t* size_table) const;

 private:
  struct Routine {
    using Function = int32_t(void* const* buffers, const int64_t* sizes, void* scratch,
                             int64_t first_task, int64_t end_task);

    explicit Routine(Fields fields);

    Function* function;
    SizeIndex tasks;
    SizeIndex nanoseconds;
  };

  class Job;

  [[noreturn]] void raise(int32_t status) const;

  std::string name_;
  std::vector<std::vector<Routine>> phases_;
  std::vector<SizeIndex> sizes_;
  SizeIndex scratch_bytes_;
  Failures failures_;
};

// Call once, so that kernels in a forked child do not wait for threads that it lacks.
void watch_for_forks();

}  // namespace mfusion
