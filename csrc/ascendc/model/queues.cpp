// TPipe, TQue and TBuf. Queues take their flags from the same ids as the kernel's own events.
#include "core.h"

namespace mfusion::model {

using AscendC::HardEvent;
using AscendC::TPosition;
using State = Buffer::State;

namespace {

constexpr int64_t kMaxBuffers = 64;

struct Route {
  const Memory& memory;
  HardEvent filled, emptied;
};

Route route_of(TPosition position) {
  switch (position) {
    case TPosition::VECIN:
      return {kUb, HardEvent::MTE2_V, HardEvent::V_MTE2};
    case TPosition::A1:
    case TPosition::B1:
    case TPosition::C1:
      return {kL1, HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2};
    case TPosition::A2:
      return {kL0A, HardEvent::MTE1_M, HardEvent::M_MTE1};
    case TPosition::B2:
      return {kL0B, HardEvent::MTE1_M, HardEvent::M_MTE1};
    case TPosition::C2:
      return {kBiasTable, HardEvent::MTE1_M, HardEvent::M_MTE1};
    case TPosition::CO1:
      return {kL0C, HardEvent::M_FIX, HardEvent::FIX_M};
    default:
      return {kUb, HardEvent::V_MTE3, HardEvent::MTE3_V};
  }
}

HardEvent filled(const QueueState& queue) { return route_of(queue.position).filled; }
HardEvent emptied(const QueueState& queue) { return route_of(queue.position).emptied; }

void signal(Core& core, Buffer& buffer, HardEvent event) {
  buffer.event = core.reserve(event);
  core.set(event, buffer.event);
}

void await(Core& core, Buffer& buffer, HardEvent event) {
  if (buffer.event < 0) return;
  core.wait(event, buffer.event);
  core.events[static_cast<int>(event)].reserved &= ~(1u << buffer.event);
  buffer.event = -1;
}

QueueState& state_of(Core& core, const Queue& queue) {
  if (!core.pipe || queue.pipe != core.pipes_opened) {
    refuse(Rule::kQueue, "InitBuffer of the current TPipe was not called for it");
  }
  return core.queues[queue.index];
}

Buffer& held_buffer(Core& core, const Queue& queue, const Local& tensor) {
  if (core.check("the tensor", tensor, 0).queue != queue.index) {
    refuse(Rule::kQueue, "the tensor belongs to another queue");
  }
  return core.buffers[tensor.buffer];
}

void lease(Core& core, Buffer& buffer) {
  buffer.state = State::kHeld;
  buffer.lease = ++core.leases;
  core.poison(buffer.begin, buffer.end - buffer.begin);
}

Local tensor_of(const Core& core, int32_t buffer, Type type) {
  return {type, buffer, core.buffers[buffer].lease, core.buffers[buffer].begin};
}

}  // namespace

void open_pipe(void* pipe) {
  Core& core = enter("TPipe");
  if (core.pipe) refuse(Rule::kCapacity, "another TPipe is open");
  core.pipe = pipe;
  ++core.pipes_opened;
  for (Event& event : core.events) event.reserved = 0;
  // The vendor's keeps three for its Matmul.
  if (core.is_cube) core.events[static_cast<int>(HardEvent::M_MTE1)].reserved = 0b111;
}

// Like the vendor's, this waits for the flags of freed buffers and then for all pipes.
void close_pipe(void* pipe) {
  Core& core = enter("TPipe::Destroy");
  if (core.pipe != pipe) return;
  for (Buffer& buffer : core.buffers) {
    const QueueState& queue = core.queues[buffer.queue];
    if (queue.position == TPosition::VECCALC) continue;
    if (buffer.state != State::kFree) {
      refuse(Rule::kQueue, "the buffer at %s byte %ld is never freed", buffer.memory->name,
             buffer.begin - buffer.memory->begin);
    }
    await(core, buffer, emptied(queue));
  }
  core.drain();
  core.accesses.clear();
  core.buffers.clear();
  core.queues.clear();
  core.pipe = nullptr;
}

void* current_pipe() {
  Core& core = enter("GetTPipePtr");
  if (!core.pipe) refuse(Rule::kQueue, "there is no TPipe");
  return core.pipe;
}

Queue init_buffers(TPosition position, int64_t depth, int64_t count, int64_t bytes) {
  Core& core = enter("InitBuffer");
  if (!core.pipe) refuse(Rule::kQueue, "its TPipe was destroyed");
  check_field("num", count, 1, UINT8_MAX);
  check_field("len", bytes, 1, UINT32_MAX);
  bytes = round_up(bytes, kBlockBytes);
  const Memory& memory = route_of(position).memory;
  if (core.is_cube == (&memory == &kUb)) {
    refuse(Rule::kMode, "a %s core has no %s", core.is_cube ? "cube" : "vector", memory.name);
  }
  int64_t begin = memory.begin;
  for (const Buffer& other : core.buffers) begin = other.memory == &memory ? other.end : begin;
  int64_t end = begin + count * bytes;
  if (end > memory.begin + memory.bytes) {
    refuse(Rule::kCapacity, "buffers take %ld bytes of %s, which has %ld", end - memory.begin,
           memory.name, memory.bytes);
  }
  auto first = static_cast<int32_t>(core.buffers.size());
  if (first + count > kMaxBuffers) {
    refuse(Rule::kCapacity, "there are %ld buffers, and at most %ld", first + count, kMaxBuffers);
  }
  int64_t alike = count;
  for (const QueueState& other : core.queues) alike += other.position == position ? other.count : 0;
  if (position != TPosition::VECCALC && alike > kEventIds) {
    refuse(Rule::kCapacity, "one position has %ld queue buffers, and at most %d", alike, kEventIds);
  }

  auto index = static_cast<int32_t>(core.queues.size());
  core.queues.push_back({position, depth, first, static_cast<int32_t>(count)});
  for (; begin < end; begin += bytes)
    core.buffers.push_back({begin, begin + bytes, index, &memory});
  if (position == TPosition::VECCALC) lease(core, core.buffers.back());
  if (!core.is_cube) core.counters.peak_ub_bytes = std::max(core.counters.peak_ub_bytes, end);
  return {core.pipes_opened, index};
}

Local get_buffer(const Queue& queue, Type type) {
  Core& core = enter("TBuf::Get");
  return tensor_of(core, state_of(core, queue).first, type);
}

Local alloc_tensor(const Queue& queue, Type type) {
  Core& core = enter("AllocTensor");
  QueueState& state = state_of(core, queue);
  for (int32_t tries = 0; tries < state.count; ++tries) {
    int32_t index = state.first + state.cursor;
    state.cursor = (state.cursor + 1) % state.count;
    Buffer& buffer = core.buffers[index];
    if (buffer.state != State::kFree) continue;
    await(core, buffer, emptied(state));
    lease(core, buffer);
    return tensor_of(core, index, type);
  }
  refuse(Rule::kQueue, "none of the queue's %d buffers is free", state.count);
}

void enqueue(const Queue& queue, const Local& tensor) {
  Core& core = enter("EnQue");
  QueueState& state = state_of(core, queue);
  Buffer& buffer = held_buffer(core, queue, tensor);
  if (static_cast<int64_t>(state.queued.size()) >= state.depth) {
    refuse(Rule::kQueue, "the queue is full at its depth of %ld", state.depth);
  }
  buffer.state = State::kQueued;
  state.queued.push_back(tensor.buffer);
  signal(core, buffer, filled(state));
}

Local dequeue(const Queue& queue, Type type) {
  Core& core = enter("DeQue");
  QueueState& state = state_of(core, queue);
  if (state.queued.empty()) refuse(Rule::kQueue, "the queue is empty");
  int32_t index = state.queued.front();
  state.queued.erase(state.queued.begin());
  core.buffers[index].state = State::kHeld;
  await(core, core.buffers[index], filled(state));
  return tensor_of(core, index, type);
}

void free_tensor(const Queue& queue, const Local& tensor) {
  Core& core = enter("FreeTensor");
  QueueState& state = state_of(core, queue);
  Buffer& buffer = held_buffer(core, queue, tensor);
  buffer.state = State::kFree;
  buffer.lease = 0;
  signal(core, buffer, emptied(state));
}

Local local_at(uint64_t address, Type type) {
  Core& core = enter("TransDataTo5HD");
  auto at = static_cast<int64_t>(address);
  for (size_t i = 0; i < core.buffers.size(); ++i) {
    const Buffer& buffer = core.buffers[i];
    if (at >= buffer.begin && at < buffer.end) {
      return {type, static_cast<int32_t>(i), buffer.lease, at};
    }
  }
  refuse(Rule::kBounds, "UB byte %ld is in no buffer", at);
}

}  // namespace mfusion::model
