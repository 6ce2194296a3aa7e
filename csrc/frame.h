// The state of one call. It lives on the caller's stack, so calls may overlap and nest.
#pragma once

#include "arena.h"
#include "device.h"
#include "modes.h"
#include "small_array.h"

namespace mfusion {

using SizeIndex = int64_t;
using CellIndex = int64_t;

// Holds one buffer of the memory plan.
struct Cell {
  Ref object;
  Ref stand_in;  // a copy of `object` in the planned layout, if it came in another
  char* data = nullptr;
  bool is_only_realigned = false;  // then only kernels use `stand_in`, and views keep their base

  PyObject* planned_tensor() const {
    return stand_in && !is_only_realigned ? stand_in.get() : object.get();
  }
};

struct Frame {
  explicit Frame(size_t cell_count) : cells(cell_count) {}

  const Device* device = nullptr;  // null in a program for the host
  const int64_t* sizes = nullptr;
  // PyTorch can keep a negation as a flag that DLPack does not report, and asking costs more than
  // all other checks. Dynamo guards that flag on its inputs, but nothing does on boxed tangents.
  bool may_hold_negated = false;
  SuspendedModes modes;
  ArenaLease arena;
  SmallArray<Cell, 64> cells;  // the inputs come first
};

}  // namespace mfusion
