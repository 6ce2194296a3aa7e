// The flags between a cube core and its two vector cores.
#pragma once

#include "core.h"
#include "turns.h"

namespace mfusion::model {

class Crossing {
 public:
  void set(const Core& core, pipe_t pipe, int64_t id);
  // A cube waits for both vector cores. It holds back all of the core's pipes.
  void wait(Core& core, int64_t id, Turns& turns);
  void check_exit() const;

 private:
  static constexpr int kIds = 16;

  // For each vector core and id, the sets that no wait has taken, with what had finished by each.
  using Pending = std::vector<Clocks>[2][kIds];
  Pending to_vector_, to_cube_;
};

}  // namespace mfusion::model
