#pragma once

#include "cpython.h"

#include <vector>

namespace mfusion {

// Whether the bytes spanned by a tensor at one of the `mutated` positions meet those of any other
// tensor among `arguments`. `is_exempt`, if given, selects tensors that are not examined. It is
// called after the address of each mutated tensor has been taken.
bool overlaps(PyObject* const* arguments, size_t count, const std::vector<int64_t>& mutated,
              PyObject* is_exempt = nullptr);

}  // namespace mfusion
