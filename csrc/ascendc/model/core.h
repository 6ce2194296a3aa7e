// The state of one core.
#pragma once

#include <vector>

#include "accesses.h"
#include "include/run.h"
#include "rules.h"

namespace mfusion::model {

constexpr int64_t kBlockBytes = 32;
constexpr int64_t kRepeatBytes = 256;
constexpr int64_t kMaxRepeats = 255;
constexpr int64_t kUsableBytes = 188'160;  // the API keeps the rest of UB for itself
constexpr int64_t kUbBytes = 196'608;
// Each bit of UB has a shadow bit this many bytes on, which is set while its value is undefined.
constexpr int64_t kShadow = kUbBytes + kRepeatBytes;
constexpr int kEventIds = 8;
constexpr int64_t kFractalRows = 16, kFractalBytes = 512;

// A vector core has UB. A cube core has the others, which the model lays end to end.
struct Memory {
  const char* name;
  int64_t begin, bytes, alignment;
};

inline constexpr Memory kUb{"UB", 0, kUsableBytes, kBlockBytes};
inline constexpr Memory kL1{"L1", 0, (512 << 10) - 256, kBlockBytes};
inline constexpr Memory kL0A{"L0A", 512 << 10, 64 << 10, 512};
inline constexpr Memory kL0B{"L0B", 576 << 10, 64 << 10, 512};
inline constexpr Memory kL0C{"L0C", 640 << 10, 128 << 10, 1024};
inline constexpr Memory kBiasTable{"the bias table", 768 << 10, 1024, 64};
constexpr int64_t kCubeShadow = kBiasTable.begin + kBiasTable.bytes;

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

struct Buffer {
  enum class State { kFree, kHeld, kQueued };
  int64_t begin, end;
  int32_t queue;
  const Memory* memory;
  State state = State::kFree;
  int64_t lease = 0;
  int event = -1;  // the flag that its next user waits for
};

struct QueueState {
  AscendC::TPosition position;
  int64_t depth;
  int32_t first, count;
  int32_t cursor = 0;
  std::vector<int32_t> queued = {};
};

struct Event {
  uint32_t reserved = 0, set = 0;  // a bit for each id
  Clock finished[kEventIds] = {};
};

struct CacheLineState {
  bool dirty = false, stale = false;
};

class GlobalMemory;

struct Core {
  // Makes the next instruction of `on_pipe` the current one.
  void issue(pipe_t on_pipe);
  void check_has(pipe_t on_pipe) const;
  void issue_vector(int64_t repeats);

  // Refuses a tensor that is not live or not aligned, or that lacks the `bytes` from its start.
  const Buffer& check(const char* role, const Local& tensor, int64_t bytes,
                      int64_t alignment = kBlockBytes) const;
  // The same for an operand that an instruction takes in `memory` alone.
  const Buffer& check(const char* role, const Local& tensor, int64_t bytes,
                      const Memory& memory) const;
  void check_defined(const char* role, int64_t address, int64_t bytes) const;
  void access(int64_t begin, int64_t end, bool writes) {
    accesses.record(begin, end, writes, instruction, finished[instruction.pipe], elsewhere);
  }
  void poison(int64_t address, int64_t bytes);
  void write_defined(int64_t address, const void* data, int64_t bytes);
  // Copies bytes of UB with their shadows.
  void move(int64_t to, int64_t from, int64_t bytes);

  int reserve(AscendC::HardEvent event);
  void set(AscendC::HardEvent event, int id);
  void wait(AscendC::HardEvent event, int id);
  // Makes the event's second pipe wait for its first, as the vendor's composite calls do.
  void order(AscendC::HardEvent event);
  void drain();
  void check_flushed() const;
  void check_exit();

  int64_t index;  // cube cores come after the vector cores
  bool is_cube;
  uint8_t* ub;
  GlobalMemory& gm;
  int64_t shadow = is_cube ? kCubeShadow : kShadow;
  const char* call = "the kernel";
  MfusionCoreCounters counters = {};

  Instruction instruction = {};
  Clock issued = {};
  Clock finished[kPipes] = {};  // before each pipe's next instruction starts
  Event events[kPipes * kPipes] = {};
  Clocks elsewhere = {};
  Accesses accesses{is_cube ? "on-chip" : "UB"};

  void* pipe = nullptr;
  int64_t pipes_opened = 0, leases = 0;
  std::vector<Buffer> buffers = {};
  std::vector<QueueState> queues = {};

  bool counter_mode = false;
  Combine atomic = Combine::kNone;
  Type atomic_type = Type::kFloat;
  std::map<int64_t, CacheLineState> cache = {};  // the scalar unit's, by line of GM
};

// The core that this thread is running, with `call` noted as what it is doing.
Core& enter(const char* call);

}  // namespace mfusion::model
