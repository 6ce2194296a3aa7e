#include "accesses.h"

#include "rules.h"

namespace mfusion::model {

void Accesses::record(int64_t begin, int64_t end, bool writes, const Instruction& now,
                      const Clock& finished, const Clocks& elsewhere, int64_t origin) {
  if (begin >= end) return;
  auto foreign = [&](const Instruction& other) {
    if (!other.number || other.core == now.core) return false;
    auto known = elsewhere.find(other.core);
    return known == elsewhere.end() || known->second[other.pipe] < other.number;
  };
  auto check = [&](const Instruction& earlier, const char* verb, int64_t at) {
    if (foreign(earlier)) {
      if (earlier.atomic && now.atomic) return;
      refuse(Rule::kRace, "it %s %s byte %ld, which %s on core %d %s", writes ? "writes" : "reads",
             memory_, at - origin, earlier.call, earlier.core, verb);
    }
    if (earlier.core != now.core) return;
    bool itself = earlier.pipe == now.pipe && earlier.number == now.number;
    if (earlier.number > finished[earlier.pipe] && !itself) {
      refuse(Rule::kHazard,
             "it %s %s byte %ld, which %s %s, with no %s_%s barrier or event between",
             writes ? "writes" : "reads", memory_, at - origin, earlier.call, verb,
             kPipeNames[earlier.pipe], kPipeNames[now.pipe]);
    }
  };

  auto range = ranges_.upper_bound(begin);
  if (range != ranges_.end() && range->second.begin < begin) {
    ranges_.emplace_hint(range, begin, range->second);
    range->second.begin = begin;
  }
  auto previous = ranges_.end();
  for (int64_t at = begin; at < end; at = range->first, previous = range++) {
    if (range == ranges_.end() || range->second.begin > at) {
      int64_t gap_end = range == ranges_.end() ? end : std::min(end, range->second.begin);
      range = ranges_.emplace_hint(range, gap_end, Range{at, {}, {}});
    } else if (range->first > end) {
      auto head = ranges_.emplace_hint(range, end, range->second);
      range->second.begin = end;
      range = head;
    }
    Range& state = range->second;
    check(state.write, "wrote", at);
    // Another core's access is kept, unless a flag has ordered it.
    if (!writes) {
      Instruction& last = state.reads[(now.pipe + now.core) % kReaders];
      if (!foreign(last)) last = now;
      continue;
    }
    for (const Instruction& read : state.reads) check(read, "read", at);
    state = {at, foreign(state.write) ? state.write : now, {}};
    if (previous != ranges_.end() && !now.atomic) {
      state.begin = previous->second.begin;
      ranges_.erase(previous);
    }
  }
}

}  // namespace mfusion::model
