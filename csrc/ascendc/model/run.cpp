// Runs and launches. One core runs at a time, so that every run is the same.
#include <cstdarg>
#include <cstdio>
#include <memory>
#include <utility>

#include "crossing.h"
#include "global_memory.h"
#include "turns.h"

namespace mfusion::model {
namespace {

// Unwinds the kernel to mfusion_model_run.
struct Stop {
  int32_t status;
  char message[512];
};

struct Run {
  GlobalMemory memory;
  int32_t cores;
};

struct Launch {
  void (*body)(void*);
  void* closure;
  int64_t blocks;
  KernelType type;
  Run& run;
  int64_t vectors = type == KernelType::kCube    ? 0
                    : type == KernelType::kMixed ? 2 * blocks
                                                 : blocks;
  int64_t cores = vectors + (type == KernelType::kCube || type == KernelType::kMixed ? blocks : 0);
  std::vector<MfusionCoreCounters> counters = std::vector<MfusionCoreCounters>(cores);
  Turns* turns = nullptr;
  std::vector<Crossing> crossings = {};  // for each block of a mixed kernel
  int64_t arrivals = 0;                  // at SyncAll
};

thread_local Run* current_run;
thread_local Launch* current_launch;
thread_local Core* current_core;
thread_local MfusionObserver observer;
thread_local Stop last_stop;

constexpr const char* kRuleNames[] = {"alignment",   "capacity", "bounds",  "dtype",
                                      "field range", "length",   "overlap", "undefined data",
                                      "hazard",      "flags",    "queue",   "mode",
                                      "race",        "SyncAll",  "trap"};
static_assert(std::size(kRuleNames) == static_cast<size_t>(Rule::kTrap) + 1);

// Not cleared: a buffer is poisoned when it is handed out.
std::unique_ptr<uint8_t[]> new_memory(bool is_cube) {
  return std::unique_ptr<uint8_t[]>(new uint8_t[2 * (is_cube ? kCubeShadow : kShadow)]);
}

void run_core(Launch& launch, int64_t index, uint8_t* memory) {
  Core core{index, index >= launch.vectors, memory, launch.run.memory};
  struct Scope {
    ~Scope() { current_core = nullptr, current_launch = nullptr; }
  } scope;
  current_launch = &launch;
  current_core = &core;
  launch.body(launch.closure);
  core.check_exit();
  launch.counters[index] = core.counters;
}

void run_together(Launch& launch) {
  Turns turns(launch.cores);
  launch.turns = &turns;
  launch.crossings.resize(launch.type == KernelType::kMixed ? launch.blocks : 0);
  turns.run(
      [&](int64_t index) { run_core(launch, index, new_memory(index >= launch.vectors).get()); });
  for (const Crossing& crossing : launch.crossings) crossing.check_exit();
}

Crossing& crossing_of(const Core& core) {
  Launch& launch = *current_launch;
  if (launch.type != KernelType::kMixed)
    refuse(Rule::kFlags, "only a __mix__(1, 2) kernel has them");
  return launch.crossings[core.is_cube ? core.index - launch.vectors : core.index / 2];
}

}  // namespace

void refuse(Rule rule, const char* format, ...) {
  Stop stop{-1, {}};
  const char* name = kRuleNames[static_cast<int>(rule)];
  int length = current_core
                   ? std::snprintf(stop.message, sizeof(stop.message), "%s: %s on core %ld: ", name,
                                   current_core->call, current_core->index)
                   : std::snprintf(stop.message, sizeof(stop.message), "%s: ", name);
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(stop.message + length, sizeof(stop.message) - length, format, arguments);
  va_end(arguments);
  throw stop;
}

Core& enter(const char* call) {
  Core* core = current_core;
  if (!core) refuse(Rule::kMode, "%s is called outside a kernel", call);
  core->call = call;
  return *core;
}

void launch(void (*body)(void*), void* closure, int64_t blocks, KernelType type) {
  if (!current_run || current_core) refuse(Rule::kMode, "only mfusion_launch may launch a kernel");
  check_field("the number of blocks", blocks, 1, UINT16_MAX);
  // The chip would run more of them in rounds, which the model does not.
  if (type == KernelType::kMixed)
    check_field("the number of blocks", blocks, 1, current_run->cores / 2);
  Launch launch{body, closure, blocks, type, *current_run};
  if (type >= KernelType::kVectorsTogether && blocks <= launch.run.cores) {
    run_together(launch);
  } else {
    auto memory = new_memory(type == KernelType::kCube);
    for (int64_t block = 0; block < blocks; ++block) run_core(launch, block, memory.get());
  }
  launch.run.memory.synchronise();
  if (observer) observer(launch.counters.data(), static_cast<int32_t>(launch.cores));
}

void sync_all(bool vectors_only) {
  Core& core = enter("SyncAll");
  Launch& launch = *current_launch;
  if (launch.blocks > launch.run.cores) {
    refuse(Rule::kSyncAll, "%ld blocks cannot all wait on %d cores", launch.blocks,
           launch.run.cores);
  }
  if (!launch.turns) refuse(Rule::kSyncAll, "a __vector__ or __cube__ kernel cannot call it");
  if (vectors_only == (launch.type == KernelType::kMixed)) {
    refuse(Rule::kSyncAll, "SyncAll<false> is for __mix__(1, 2), and SyncAll for __mix__(0, 1)");
  }
  core.drain();
  core.check_flushed();
  for (auto& [line, state] : core.cache) state.stale = true;  // other cores may have written it
  int64_t all = round_up(++launch.arrivals, launch.cores);
  if (launch.arrivals == all) launch.run.memory.synchronise();
  if (!launch.turns->wait([&] { return launch.arrivals >= all; })) {
    refuse(Rule::kSyncAll, "some cores wait in SyncAll, and others stop without reaching it");
  }
}

void set_cross_flag(pipe_t pipe, int64_t id) {
  Core& core = enter("CrossCoreSetFlag");
  crossing_of(core).set(core, pipe, id);
}

void wait_cross_flag(int64_t id) {
  Core& core = enter("CrossCoreWaitFlag");
  Crossing& crossing = crossing_of(core);
  crossing.wait(core, id, *current_launch->turns);
}

void fail(int32_t failure) { throw Stop{failure + 1, {}}; }

void trap() {
  enter("Trap");
  refuse(Rule::kTrap, "the kernel stopped itself");
}

bool is_cube() { return enter("ASCEND_IS_AIC").is_cube; }

int64_t block_index() {
  const Core& core = enter("GetBlockIdx");
  return core.index - (core.is_cube ? current_launch->vectors : 0);
}

int64_t block_count() {
  enter("GetBlockNum");
  return current_launch->blocks;
}

}  // namespace mfusion::model

using namespace mfusion::model;

int32_t mfusion_model_run(decltype(mfusion_launch)* launch, const MfusionTiling* tiling,
                          void* const* buffers, const int64_t* buffer_bytes, int32_t inputs,
                          int32_t outputs, void* workspace, int32_t cores) {
  last_stop = {};
  try {
    Run run{{buffers, buffer_bytes, inputs, outputs, workspace, tiling->workspace_bytes}, cores};
    current_run = &run;
    launch(tiling, buffers, workspace, nullptr);
  } catch (const Stop& stop) {
    last_stop = stop;
  } catch (const std::exception& error) {
    last_stop.status = -1;
    std::snprintf(last_stop.message, sizeof(last_stop.message), "the model failed: %s",
                  error.what());
  }
  current_run = nullptr;
  return last_stop.status;
}

const char* mfusion_model_error() { return last_stop.message; }

MfusionObserver mfusion_model_observe(MfusionObserver next) {
  return std::exchange(observer, next);
}
