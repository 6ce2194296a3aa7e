#pragma once

#include "cpython.h"

namespace mfusion {

// Turns autograd and autocast off on this thread. A plan already holds every cast and gradient
// that they would add.
class SuspendedModes {
 public:
  ~SuspendedModes();

  void suspend();
  void restore();
  bool caller_has_grad() const;

 private:
  bool is_suspended_ = false;
  bool had_grad_ = false;
  Ref autocast_guard_;
};

}  // namespace mfusion
