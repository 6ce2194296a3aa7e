// UB, the pipes' clocks and the flags between them.
#include "core.h"

#include <cstring>

namespace mfusion::model {

using AscendC::HardEvent;

namespace {

int setter(HardEvent event) { return static_cast<int>(event) / kPipes; }
int waiter(HardEvent event) { return static_cast<int>(event) % kPipes; }
Event& state_of(Core& core, HardEvent event) { return core.events[static_cast<int>(event)]; }

[[noreturn]] void refuse_flag(HardEvent event, int64_t id, const char* problem) {
  refuse(Rule::kFlags, "flag %ld of %s_%s %s", id, kPipeNames[setter(event)],
         kPipeNames[waiter(event)], problem);
}

int first_free(Core& core, HardEvent event) {
  if (!core.pipe) refuse(Rule::kQueue, "there is no TPipe");
  int id = __builtin_ctz(~state_of(core, event).reserved);
  if (id >= kEventIds) refuse_flag(event, id, "does not exist, and the others are reserved");
  return id;
}

int checked_id(Core& core, HardEvent event, int64_t id) {
  check_field("the event id", id, 0, kEventIds - 1);
  // The compiler uses the last two itself, unless the TPipe has handed them out.
  if (id >= kEventIds - 2 && id > __builtin_ctz(~state_of(core, event).reserved) &&
      !(state_of(core, event).reserved >> id & 1)) {
    refuse_flag(event, id, "is kept for the system");
  }
  return static_cast<int>(id);
}

}  // namespace

void Core::check_has(pipe_t on_pipe) const {
  if (on_pipe != PIPE_S && on_pipe != PIPE_MTE2 && is_cube != (on_pipe >= PIPE_MTE1)) {
    refuse(Rule::kMode, "a %s core has no pipe %s", is_cube ? "cube" : "vector",
           kPipeNames[on_pipe]);
  }
}

void Core::issue(pipe_t on_pipe) {
  check_has(on_pipe);
  finished[PIPE_S][PIPE_S] = issued[PIPE_S];
  instruction = {call, ++issued[on_pipe], static_cast<uint16_t>(index),
                 static_cast<uint8_t>(on_pipe), on_pipe == PIPE_MTE3 && atomic != Combine::kNone};
}

void Core::issue_vector(int64_t repeats) {
  issue(PIPE_V);
  ++counters.vector_instructions;
  counters.vector_repeats += repeats;
}

const Buffer& Core::check(const char* role, const Local& tensor, int64_t bytes,
                          int64_t alignment) const {
  if (!tensor.lease) refuse(Rule::kQueue, "%s has no buffer", role);
  if (static_cast<size_t>(tensor.buffer) >= buffers.size() ||
      buffers[tensor.buffer].lease != tensor.lease) {
    refuse(Rule::kQueue, "%s is used after its buffer was freed", role);
  }
  const Buffer& buffer = buffers[tensor.buffer];
  if (buffer.state == Buffer::State::kQueued) {
    refuse(Rule::kQueue, "%s is used between EnQue and DeQue", role);
  }
  int64_t offset = tensor.address - buffer.begin, size = buffer.end - buffer.begin;
  if (buffer.begin % alignment) {
    refuse(Rule::kAlignment, "the buffer of %s starts off a multiple of %ld", role, alignment);
  }
  if (offset % alignment) {
    refuse(Rule::kAlignment, "%s starts at byte %ld of its buffer, not a multiple of %ld", role,
           offset, alignment);
  }
  if (offset < 0 || bytes > size - offset) {
    refuse(Rule::kBounds, "%s takes %ld bytes from byte %ld of a buffer of %ld", role, bytes,
           offset, size);
  }
  return buffer;
}

const Buffer& Core::check(const char* role, const Local& tensor, int64_t bytes,
                          const Memory& memory) const {
  if (const Memory* own = check(role, tensor, 0, 1).memory; own != &memory) {
    refuse(Rule::kQueue, "%s is in %s, not in %s", role, own->name, memory.name);
  }
  return check(role, tensor, bytes, memory.alignment);
}

void Core::check_defined(const char* role, int64_t address, int64_t bytes) const {
  const uint8_t* undefined = ub + shadow + address;
  uint8_t any = 0;
  for (int64_t i = 0; i < bytes; ++i) any |= undefined[i];
  if (!any) return;
  int64_t first = 0;
  while (!undefined[first]) ++first;
  refuse(Rule::kPoison, "%s is undefined at byte %ld of the %ld from UB byte %ld", role, first,
         bytes, address);
}

void Core::poison(int64_t address, int64_t bytes) {
  std::memset(ub + shadow + address, 0xff, bytes);
}

void Core::write_defined(int64_t address, const void* data, int64_t bytes) {
  std::memcpy(ub + address, data, bytes);
  std::memset(ub + shadow + address, 0, bytes);
}

void Core::move(int64_t to, int64_t from, int64_t bytes) {
  std::memmove(ub + to, ub + from, bytes);
  std::memmove(ub + shadow + to, ub + shadow + from, bytes);
}

int Core::reserve(HardEvent event) {
  int id = first_free(*this, event);
  state_of(*this, event).reserved |= 1u << id;
  return id;
}

void Core::set(HardEvent event, int id) {
  for (int end : {setter(event), waiter(event)}) check_has(static_cast<pipe_t>(end));
  Event& state = state_of(*this, event);
  if (state.set >> id & 1) refuse_flag(event, id, "is set twice with no wait between");
  state.set |= 1u << id;
  state.finished[id] = finished[setter(event)];
  state.finished[id][setter(event)] = issued[setter(event)];
}

void Core::wait(HardEvent event, int id) {
  Event& state = state_of(*this, event);
  if (!(state.set >> id & 1)) refuse_flag(event, id, "is not set, so the wait never ends");
  state.set &= ~(1u << id);
  for (int held = 0; held < kPipes; ++held) {
    // The scalar unit issues every instruction, so its wait holds back all pipes.
    if (held != waiter(event) && waiter(event) != PIPE_S) continue;
    for (int other = 0; other < kPipes; ++other) {
      finished[held][other] = std::max(finished[held][other], state.finished[id][other]);
    }
  }
}

void Core::order(HardEvent event) {
  int id = first_free(*this, event);
  set(event, id);
  wait(event, id);
}

void Core::drain() {
  for (Clock& clock : finished) clock = issued;
}

void Core::check_flushed() const {
  for (const auto& [line, state] : cache) {
    if (state.dirty) refuse(Rule::kRace, "a scalar write to GM is not flushed");
  }
}

void Core::check_exit() {
  call = "the kernel's end";
  if (pipe) refuse(Rule::kQueue, "a TPipe is still open");
  for (int event = 0; event < kPipes * kPipes; ++event) {
    if (uint32_t ids = events[event].set) {
      refuse_flag(static_cast<HardEvent>(event), __builtin_ctz(ids), "is left set");
    }
  }
  if (atomic != Combine::kNone) refuse(Rule::kMode, "atomic mode is left on");
  if (counter_mode) refuse(Rule::kMode, "the mask is left in counter mode");
  check_flushed();
}

int8_t fetch_event(HardEvent event) { return first_free(enter("FetchEventID"), event); }
int8_t alloc_event(HardEvent event) { return enter("AllocEventID").reserve(event); }

void release_event(HardEvent event, int64_t id) {
  Core& core = enter("ReleaseEventID");
  uint32_t bit = 1u << checked_id(core, event, id);
  if (!(state_of(core, event).reserved & bit)) refuse_flag(event, id, "is not reserved");
  state_of(core, event).reserved &= ~bit;
}

void set_flag(HardEvent event, int64_t id) {
  Core& core = enter("SetFlag");
  core.set(event, checked_id(core, event, id));
}

void wait_flag(HardEvent event, int64_t id) {
  Core& core = enter("WaitFlag");
  core.wait(event, checked_id(core, event, id));
}

void barrier(pipe_t pipe) {
  Core& core = enter("PipeBarrier");
  if (pipe == PIPE_S) refuse(Rule::kField, "PIPE_S has no barrier");
  if (pipe == PIPE_ALL) return core.drain();
  core.finished[pipe][pipe] = core.issued[pipe];
}

void set_counter_mode(bool on) { enter(on ? "SetMaskCount" : "SetMaskNorm").counter_mode = on; }

}  // namespace mfusion::model
