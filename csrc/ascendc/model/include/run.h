// The host model's C API. Its state is per thread, and no exception leaves it.
#pragma once

#include "../../support/abi.h"

// What one core did in one launch.
struct MfusionCoreCounters {
  int64_t bytes_read;             // from GM
  int64_t bytes_written;          // to GM
  int64_t double_buffered_bytes;  // of those two, through a queue that has several buffers
  int64_t copies;                 // DMA instructions
  int64_t vector_instructions;
  int64_t vector_repeats;
  int64_t scalar_ub_accesses;
  int64_t scalar_gm_accesses;
  int64_t cube_multiplications;
  int64_t peak_ub_bytes;
};

// Cube cores come after the vector cores.
using MfusionObserver = void (*)(const MfusionCoreCounters* cores, int32_t count);

#pragma GCC visibility push(default)
extern "C" {

// Calls `launch` on a model of a chip with `cores` vector cores. `buffers` holds the inputs and
// then the outputs, and `workspace` has `tiling->workspace_bytes`. An input may be written only
// where it is also an output. Returns 0, or n + 1 after MFUSION_FAIL(n), or -1 if the kernel broke
// a rule.
int32_t mfusion_model_run(decltype(mfusion_launch)* launch, const MfusionTiling* tiling,
                          void* const* buffers, const int64_t* buffer_bytes, int32_t inputs,
                          int32_t outputs, void* workspace, int32_t cores);

// The rule that this thread's last run broke. The text lasts until its next run.
const char* mfusion_model_error();

// Has `observer`, which may be null, called after each launch on this thread. Returns the last one.
MfusionObserver mfusion_model_observe(MfusionObserver observer);
}
#pragma GCC visibility pop
