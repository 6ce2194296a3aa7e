#include "modes.h"

#include "torch_api.h"

namespace mfusion {

void SuspendedModes::suspend() {
  if (std::exchange(is_suspended_, true)) return;
  had_grad_ = holds(torch.is_grad_enabled);
  if (had_grad_) call(torch.set_grad_enabled, Py_False);
  if (holds(torch.is_any_autocast_enabled)) {
    autocast_guard_ = call(torch.disable_autocast);
    call(attribute(autocast_guard_.get(), "__enter__").get());
  }
}

void SuspendedModes::restore() {
  is_suspended_ = false;
  if (const Ref guard = std::move(autocast_guard_)) {
    call(attribute(guard.get(), "__exit__").get(), Py_None, Py_None, Py_None);
  }
  if (std::exchange(had_grad_, false)) call(torch.set_grad_enabled, Py_True);
}

bool SuspendedModes::caller_has_grad() const {
  return is_suspended_ ? had_grad_ : holds(torch.is_grad_enabled);
}

SuspendedModes::~SuspendedModes() {
  if (is_suspended_) clean_up([&] { restore(); });
}

}  // namespace mfusion
