#include "crossing.h"

namespace mfusion::model {
namespace {

constexpr size_t kMaxPending = 15;

void check_id(int64_t id) {
  check_field("flagId", id, 0, 15);
  if (id >= 11 && id <= 14) refuse(Rule::kFlags, "flag %ld is kept for SyncAll", id);
}

void advance(Clock& clock, const Clock& to) {
  for (int pipe = 0; pipe < kPipes; ++pipe) clock[pipe] = std::max(clock[pipe], to[pipe]);
}

bool serves(const Core& core, int side) { return core.is_cube || core.index % 2 == side; }

}  // namespace

void Crossing::set(const Core& core, pipe_t pipe, int64_t id) {
  check_id(id);
  if (pipe == PIPE_S || pipe == PIPE_ALL) refuse(Rule::kField, "PIPE_S and PIPE_ALL set no flag");
  core.check_has(pipe);
  Clocks finished = core.elsewhere;
  (finished[core.index] = core.finished[pipe])[pipe] = core.issued[pipe];
  for (int side : {0, 1}) {
    if (!serves(core, side)) continue;
    auto& pending = (core.is_cube ? to_vector_ : to_cube_)[side][id];
    if (pending.size() == kMaxPending) {
      refuse(Rule::kFlags, "flag %ld is set more than %zu times with no wait", id, kMaxPending);
    }
    pending.push_back(finished);
  }
}

void Crossing::wait(Core& core, int64_t id, Turns& turns) {
  check_id(id);
  for (int side : {0, 1}) {
    if (!serves(core, side)) continue;
    auto& pending = (core.is_cube ? to_cube_ : to_vector_)[side][id];
    if (!turns.wait([&] { return !pending.empty(); })) {
      refuse(Rule::kFlags, "no core is left to set flag %ld, so the wait never ends", id);
    }
    for (const auto& [other, clock] : pending.front()) advance(core.elsewhere[other], clock);
    pending.erase(pending.begin());
  }
  // The other side may have waited for this core in its turn.
  for (Clock& clock : core.finished) advance(clock, core.elsewhere[core.index]);
}

void Crossing::check_exit() const {
  for (int side : {0, 1}) {
    for (int id = 0; id < kIds; ++id) {
      if (to_vector_[side][id].empty() && to_cube_[side][id].empty()) continue;
      refuse(Rule::kFlags, "flag %d between cores is left set", id);
    }
  }
}

}  // namespace mfusion::model
