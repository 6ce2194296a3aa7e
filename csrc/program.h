// A linked plan, ready to run.
#pragma once

#include "expression.h"
#include "sizes.h"
#include "steps.h"

namespace mfusion {

class Program {
 public:
  explicit Program(Fields fields);

  // `owner`, if given, is the list that holds `inputs`. It is emptied, so that each input is freed
  // after its last use.
  Ref run(PyObject* const* inputs, size_t count, PyObject* owner = nullptr);

 private:
  static constexpr SizeIndex kNoArena = -1;

  Ref run_wide(Frame& frame, bool is_boxed) const;

  size_t input_count_;
  size_t cell_count_;
  SizeProgram sizes_;
  std::vector<SizeIndex> narrow_sizes_;  // the kernels need these to fit in 32 bits
  PyObject* wide_runner_;                // returns the runner for the calls in which they do not
  std::optional<Device> device_;
  SizeIndex arena_bytes_;
  std::vector<std::unique_ptr<Step>> steps_;
  Expression outputs_;
  ArenaDemand arena_demand_;
  ModelWatch model_watch_;
};

}  // namespace mfusion
