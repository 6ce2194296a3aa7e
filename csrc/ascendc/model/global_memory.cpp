#include "global_memory.h"

#include "numbers.h"

namespace mfusion::model {
namespace {

constexpr int64_t kLineBytes = 64;

uint8_t* pointer(int64_t address) { return reinterpret_cast<uint8_t*>(address); }

}  // namespace

GlobalMemory::GlobalMemory(void* const* buffers, const int64_t* bytes, int32_t inputs,
                           int32_t outputs, void* workspace, int64_t workspace_bytes)
    : workspace_shadow_(workspace_bytes, 0xff) {
  auto add = [&](const char* kind, int32_t number, void* data, int64_t size, bool writable) {
    int64_t begin = reinterpret_cast<intptr_t>(data);
    tensors_.push_back({kind, number, begin, begin + size, writable, writable});
  };
  for (int32_t i = 0; i < inputs; ++i) add("input", i, buffers[i], bytes[i], false);
  for (int32_t i = 0; i < outputs; ++i)
    add("output", i, buffers[inputs + i], bytes[inputs + i], true);
  add("workspace", 0, workspace, workspace_bytes, true);
  for (Tensor& tensor : tensors_) {
    for (const Tensor& other : tensors_) {
      tensor.tracked |= other.writable && other.begin < tensor.end && tensor.begin < other.end;
    }
  }
}

const GlobalMemory::Tensor& GlobalMemory::find(const Global& place, int64_t bytes,
                                               bool writes) const {
  if (place.size >= 0 && (place.offset < 0 || bytes > place.size - place.offset)) {
    refuse(Rule::kBounds, "it takes %ld bytes from byte %ld of a GlobalTensor of %ld", bytes,
           place.offset, place.size);
  }
  int64_t base = reinterpret_cast<intptr_t>(place.base);
  const Tensor* owner = nullptr;
  bool read_only = false;
  // Views of one storage overlap, so several tensors may hold the base.
  for (const Tensor& tensor : tensors_) {
    if (base < tensor.begin || base >= tensor.end) continue;
    bool inside = place.offset >= tensor.begin - base && place.offset <= tensor.end - base - bytes;
    if (inside && (tensor.writable || !writes)) return tensor;
    if (!read_only) owner = &tensor;
    read_only |= inside;
  }
  if (!owner) refuse(Rule::kBounds, "the GlobalTensor points into none of the kernel's tensors");
  if (read_only) refuse(Rule::kBounds, "it writes to input %d", owner->number);
  refuse(Rule::kBounds, "it takes %ld bytes from byte %ld of %s %d, which has %ld", bytes,
         base - owner->begin + place.offset, owner->kind, owner->number, owner->end - owner->begin);
}

void GlobalMemory::track(Core& core, const Tensor& tensor, int64_t address, int64_t bytes,
                         bool writes) {
  if (!tensor.tracked) return;
  const Instruction& now = core.instruction;
  accesses_.record(address, address + bytes, writes, now, core.finished[now.pipe], core.elsewhere,
                   tensor.begin);

  // The scalar unit's cache is coherent neither with copies nor with other cores.
  int64_t first = address / kLineBytes, last = (address + bytes - 1) / kLineBytes;
  if (now.pipe != PIPE_S) {
    for (auto line = core.cache.lower_bound(first); line != core.cache.end() && line->first <= last;
         ++line) {
      if (line->second.dirty) refuse(Rule::kRace, "a scalar write to the same line is not flushed");
      line->second.stale |= writes;
    }
    return;
  }
  CacheLineState& line = core.cache[first];
  if (line.stale) refuse(Rule::kRace, "the cached line is older than a copy or a SyncAll");
  if (!writes) return;
  line.dirty = true;
  int64_t writer = line_writers_.emplace(first, core.index).first->second;
  if (writer != core.index) {
    refuse(Rule::kRace, "core %ld writes to the same %ld-byte line", writer, kLineBytes);
  }
}

uint8_t* GlobalMemory::shadow_of(const Tensor& tensor, int64_t address) {
  return &tensor == &tensors_.back() ? &workspace_shadow_[address - tensor.begin] : nullptr;
}

void GlobalMemory::read(Core& core, const Tensor& tensor, int64_t address, int64_t bytes,
                        void* data, uint8_t* shadow) {
  track(core, tensor, address, bytes, false);
  std::memcpy(data, pointer(address), bytes);
  if (const uint8_t* unwritten = shadow_of(tensor, address)) {
    std::memcpy(shadow, unwritten, bytes);
  } else {
    std::memset(shadow, 0, bytes);
  }
  core.counters.bytes_read += bytes;
}

void GlobalMemory::write(Core& core, const Tensor& tensor, int64_t address, int64_t bytes,
                         const uint8_t* data) {
  track(core, tensor, address, bytes, true);
  uint8_t* to = pointer(address);
  uint8_t* unwritten = shadow_of(tensor, address);
  if (core.instruction.atomic) {
    if (unwritten && std::memchr(unwritten, 0xff, bytes)) {
      refuse(Rule::kPoison, "it updates workspace that nothing has written");
    }
    with_type(Atomic{}, core.atomic_type, [&](auto zero) {
      using T = decltype(zero);
      for (int64_t i = 0; i < bytes; i += sizeof(T)) {
        store(to + i, combine(core.atomic, load<T>(to + i), load<T>(data + i)));
      }
    });
  } else {
    std::memcpy(to, data, bytes);
    if (unwritten) std::memset(unwritten, 0, bytes);
  }
  core.counters.bytes_written += bytes;
}

void GlobalMemory::poison(const Tensor& tensor, int64_t address, int64_t bytes) {
  uint8_t* shadow = shadow_of(tensor, address);
  if (!shadow) {
    refuse(Rule::kPoison, "byte %ld of output %d gets an undefined value", address - tensor.begin,
           tensor.number);
  }
  std::memset(shadow, 0xff, bytes);
}

void GlobalMemory::clean_cache(Core& core, const Global& place, AscendC::CacheLine lines) {
  if (lines == AscendC::CacheLine::ENTIRE_DATA_CACHE) return core.cache.clear();
  core.cache.erase(address_of(place) / kLineBytes);
}

void GlobalMemory::synchronise() {
  accesses_.clear();
  line_writers_.clear();
}

}  // namespace mfusion::model
