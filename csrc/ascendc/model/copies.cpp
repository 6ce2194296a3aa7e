// Copies between GM and UB, and the scalar unit's loads and stores.
#include "global_memory.h"

namespace mfusion::model {

using AscendC::DataCopyExtParams;

namespace {

// Returns whether there is anything to copy.
bool check_rows(const DataCopyExtParams& rows, Type type) {
  if (type == Type::kBool) refuse_type(type);
  check_field("blockCount", rows.blockCount, 0, 4095);
  check_field("blockLen", rows.blockLen, 0, 2'097'151);
  check_field("srcStride", rows.srcStride, 0, UINT32_MAX);
  check_field("dstStride", rows.dstStride, 0, UINT32_MAX);
  if (rows.blockLen % size_of(type)) {
    refuse(Rule::kLength, "blockLen is %ld, not a whole number of %s", rows.blockLen,
           name_of(type));
  }
  return rows.blockCount && rows.blockLen;
}

// Where a copy's rows lie in one memory.
struct Rows {
  int64_t count, bytes, gap;
  int64_t offset(int64_t row) const { return row * (bytes + gap); }
  int64_t span() const { return offset(count - 1) + bytes; }
};

void start_copy(Core& core, pipe_t pipe, const char* role, const Local& tensor, const Rows& rows,
                int64_t payload) {
  const Buffer& buffer = core.check(role, tensor, rows.span(), kUb);
  core.issue(pipe);
  ++core.counters.copies;
  if (core.queues[buffer.queue].count > 1) core.counters.double_buffered_bytes += payload;
  Rows runs = rows.gap ? rows : Rows{1, rows.span(), 0};
  for (int64_t row = 0; row < runs.count; ++row) {
    int64_t begin = tensor.address + runs.offset(row);
    core.access(begin, begin + runs.bytes, pipe == PIPE_MTE2);
  }
}

void copy_in(Core& core, const Local& dst, const Global& src, const DataCopyExtParams& rows,
             int64_t left, int64_t right, const void* value) {
  if (!check_rows(rows, dst.type)) return;
  int64_t size = size_of(dst.type), bytes = rows.blockLen;
  check_field("leftPadding", left, 0, kBlockBytes / size);
  check_field("rightPadding", right, 0, kBlockBytes / size);
  if (const int64_t zero = 0; value && size == 8 && __builtin_memcmp(value, &zero, 8)) {
    refuse(Rule::kField, "a 64-bit paddingValue must be 0");
  }
  Rows from{rows.blockCount, bytes, rows.srcStride};
  Rows to{rows.blockCount, round_up(bytes + (left + right) * size, kBlockBytes),
          rows.dstStride * kBlockBytes};
  const auto& tensor = core.gm.find(src, from.span(), false);
  start_copy(core, PIPE_MTE2, "dst", dst, to, from.count * bytes);

  // With no padding asked for, the chip ignores the value and fills the tail with a dummy.
  bool defined = value && left + right;
  auto pad = [&](int64_t begin, int64_t end) {
    if (!defined) return core.poison(begin, end - begin);
    for (; begin < end; begin += size) core.write_defined(begin, value, size);
  };
  for (int64_t row = 0; row < from.count; ++row) {
    int64_t begin = dst.address + to.offset(row), data = begin + left * size;
    core.gm.read(core, tensor, address_of(src) + from.offset(row), bytes, core.ub + data,
                 core.ub + kShadow + data);
    pad(begin, data);
    pad(data + bytes, begin + to.bytes);
  }
}

void copy_out(Core& core, const Global& dst, const Local& src, const DataCopyExtParams& rows) {
  if (!check_rows(rows, src.type)) return;
  if (core.atomic != Combine::kNone && core.atomic_type != src.type) {
    refuse(Rule::kDtype, "it copies %s in atomic mode for %s", name_of(src.type),
           name_of(core.atomic_type));
  }
  int64_t bytes = rows.blockLen;
  Rows from{rows.blockCount, round_up(bytes, kBlockBytes), rows.srcStride * kBlockBytes};
  Rows to{rows.blockCount, bytes, rows.dstStride};
  const auto& tensor = core.gm.find(dst, to.span(), true);
  start_copy(core, PIPE_MTE3, "src", src, from, from.count * bytes);
  for (int64_t row = 0; row < from.count; ++row) {
    int64_t begin = src.address + from.offset(row);
    core.check_defined("src", begin, bytes);
    core.gm.write(core, tensor, address_of(dst) + to.offset(row), bytes, core.ub + begin);
  }
}

DataCopyExtParams whole_blocks(Type type, int64_t count) {
  check_field("count", count, 0, UINT32_MAX);
  int64_t bytes = count * size_of(type);
  if (bytes % kBlockBytes) {
    refuse(Rule::kLength, "%ld bytes would be rounded down to a multiple of %ld", bytes,
           kBlockBytes);
  }
  return {1, bytes, 0, 0, 0};
}

int64_t scalar_access(Core& core, Local tensor, int64_t index, bool writes) {
  check_field("index", index, 0, UINT32_MAX);
  int64_t size = size_of(tensor.type);
  tensor.address += index * size;
  if (core.is_cube) refuse(Rule::kMode, "a cube core has no UB");
  core.check("the element", tensor, size, size);
  core.issue(PIPE_S);
  core.access(tensor.address, tensor.address + size, writes);
  ++core.counters.scalar_ub_accesses;
  return tensor.address;
}

const GlobalMemory::Tensor& scalar_access(Core& core, Global& place, int64_t index, bool writes) {
  int64_t size = size_of(place.type);
  if (__builtin_mul_overflow(index, size, &index) ||
      __builtin_add_overflow(place.offset, index, &place.offset)) {
    refuse(Rule::kBounds, "the index overflows an address");
  }
  const auto& tensor = core.gm.find(place, size, writes);
  if (address_of(place) % size) refuse(Rule::kAlignment, "the element is off its own alignment");
  core.issue(PIPE_S);
  ++core.counters.scalar_gm_accesses;
  return tensor;
}

}  // namespace

void copy_padded(const Local& dst, const Global& src, const DataCopyExtParams& rows, int64_t left,
                 int64_t right, const void* value) {
  copy_in(enter("DataCopyPad"), dst, src, rows, left, right, value);
}

void copy_padded(const Global& dst, const Local& src, const DataCopyExtParams& rows) {
  copy_out(enter("DataCopyPad"), dst, src, rows);
}

void copy(const Local& dst, const Global& src, int64_t count) {
  Core& core = enter("DataCopy");
  copy_in(core, dst, src, whole_blocks(dst.type, count), 0, 0, nullptr);
}

void copy(const Global& dst, const Local& src, int64_t count) {
  Core& core = enter("DataCopy");
  copy_out(core, dst, src, whole_blocks(dst.type, count));
}

// Within UB, the vector unit does the copying.
void copy(const Local& dst, const Local& src, int64_t count) {
  Core& core = enter("DataCopy");
  DataCopyExtParams rows = whole_blocks(dst.type, count);
  if (!check_rows(rows, dst.type)) return;
  int64_t bytes = rows.blockLen;
  core.check("dst", dst, bytes);
  core.check("src", src, bytes);
  if (dst.address < src.address + bytes && src.address < dst.address + bytes) {
    refuse(Rule::kOverlap, "dst overlaps src");
  }
  core.issue_vector(round_up(bytes, kRepeatBytes) / kRepeatBytes);
  core.access(src.address, src.address + bytes, false);
  core.access(dst.address, dst.address + bytes, true);
  core.move(dst.address, src.address, bytes);
}

void set_atomic(Combine combine, Type type) {
  Core& core = enter("SetAtomic");
  check_type(Atomic{}, type);
  core.atomic = combine;
  core.atomic_type = type;
}

void get_value(const Local& tensor, int64_t index, void* value) {
  Core& core = enter("GetValue");
  int64_t address = scalar_access(core, tensor, index, false);
  core.check_defined("the element", address, size_of(tensor.type));
  __builtin_memcpy(value, core.ub + address, size_of(tensor.type));
}

void set_value(const Local& tensor, int64_t index, const void* value) {
  Core& core = enter("SetValue");
  core.write_defined(scalar_access(core, tensor, index, true), value, size_of(tensor.type));
}

void get_value(const Global& base, int64_t index, void* value) {
  Core& core = enter("GetValue");
  Global place = base;
  const auto& tensor = scalar_access(core, place, index, false);
  uint64_t shadow = 0;
  core.gm.read(core, tensor, address_of(place), size_of(place.type), value,
               reinterpret_cast<uint8_t*>(&shadow));
  if (shadow) refuse(Rule::kPoison, "it reads workspace that nothing has written");
}

void set_value(const Global& base, int64_t index, const void* value) {
  Core& core = enter("SetValue");
  Global place = base;
  const auto& tensor = scalar_access(core, place, index, true);
  core.gm.write(core, tensor, address_of(place), size_of(place.type),
                static_cast<const uint8_t*>(value));
}

void clean_cache(const Global& tensor, AscendC::CacheLine lines) {
  Core& core = enter("DataCacheCleanAndInvalid");
  core.gm.clean_cache(core, tensor, lines);
}

}  // namespace mfusion::model
