// Finds accesses to the same bytes that nothing orders.
#pragma once

#include <algorithm>
#include <array>
#include <map>

#include "include/api/types.h"

namespace mfusion::model {

constexpr int kPipes = PIPE_ALL;
inline constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3", "MTE1", "M", "FIX"};

// For each pipe, how many of its instructions are known to have finished.
using Clock = std::array<uint32_t, kPipes>;

// The same for other cores, by their numbers, as far as flags have told.
using Clocks = std::map<int, Clock>;

struct Instruction {
  const char* call;
  uint32_t number;  // within its pipe, from 1
  uint16_t core;
  uint8_t pipe;
  bool atomic;
};

// The last write of each range of a memory, and each pipe's last read since.
class Accesses {
 public:
  explicit Accesses(const char* memory) : memory_(memory) {}

  // Refuses the access unless the clocks cover every earlier one that conflicts with it. Messages
  // count bytes from `origin`.
  void record(int64_t begin, int64_t end, bool writes, const Instruction& instruction,
              const Clock& finished, const Clocks& elsewhere, int64_t origin = 0);
  void clear() { ranges_.clear(); }

 private:
  // Enough to keep apart the pipes of one core that read a memory, or the two vector cores of a
  // cube.
  static constexpr int kReaders = 4;

  struct Range {
    int64_t begin;
    Instruction write;
    Instruction reads[kReaders];
  };

  const char* memory_;
  std::map<int64_t, Range> ranges_;  // by their ends
};

}  // namespace mfusion::model
