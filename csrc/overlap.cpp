#include "overlap.h"

#include <algorithm>

#include "small_array.h"
#include "tensor.h"

namespace mfusion {
namespace {

struct Span {
  uintptr_t begin;
  uintptr_t end;
  bool is_mutated;
};

Span span_of(PyObject* object) {
  dlpack::Tensor tensor;
  if (!try_describe(object, tensor) || !tensor.data || tensor.is_empty()) return {0, 0, false};
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const auto begin = reinterpret_cast<uintptr_t>(tensor.first_byte());
  return {begin, begin + elements * tensor.dtype.bytes(), false};
}

}  // namespace

bool overlaps(PyObject* const* arguments, size_t count, const std::vector<int64_t>& mutated,
              PyObject* is_exempt) {
  if (mutated.empty()) return false;
  SmallArray<Span, 128> spans(count);
  std::fill_n(spans.data(), count, Span{0, 0, false});
  for (const int64_t position : mutated) {
    if (static_cast<size_t>(position) >= count) {
      fail(PyExc_IndexError, "there is no argument " + std::to_string(position));
    }
    spans[position] = span_of(arguments[position]);
    spans[position].is_mutated = true;
  }
  for (size_t i = 0; i < count; ++i) {
    if (spans[i].is_mutated || (is_exempt && holds(is_exempt, arguments[i]))) continue;
    spans[i] = span_of(arguments[i]);
  }
  std::sort(spans.data(), spans.data() + count,
            [](const Span& a, const Span& b) { return a.begin < b.begin; });
  uintptr_t end_of_any = 0, end_of_mutated = 0;
  for (size_t i = 0; i < count; ++i) {
    const Span& span = spans[i];
    if (span.begin < (span.is_mutated ? end_of_any : end_of_mutated)) return true;
    end_of_any = std::max(end_of_any, span.end);
    if (span.is_mutated) end_of_mutated = std::max(end_of_mutated, span.end);
  }
  return false;
}

}  // namespace mfusion
