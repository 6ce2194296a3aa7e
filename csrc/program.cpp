#include "program.h"

namespace mfusion {

Program::Program(Fields fields)
    : input_count_(fields.integer()),
      cell_count_(fields.integer()),
      sizes_(fields.tuple()),
      narrow_sizes_(fields.integers()),
      wide_runner_(fields.object()),
      device_(fields.optional<Device>()),
      arena_bytes_(fields.integer()),
      steps_(fields.each(Step::parse)),
      outputs_(fields.tuple()) {}

Ref Program::run(PyObject* const* inputs, size_t count, PyObject* owner) {
  if (count != input_count_) {
    fail(PyExc_TypeError, "the compiled graph takes " + std::to_string(input_count_) +
                              " inputs, but was given " + std::to_string(count));
  }
  model_watch_.follow(inputs, count);
  Frame frame(cell_count_);
  frame.may_hold_negated = owner != nullptr;
  for (size_t i = 0; i < count; ++i) frame.cells[i].object = Ref::share(inputs[i]);
  if (owner && PyList_SetSlice(owner, 0, count, nullptr) != 0) throw PythonError{};

  SmallArray<int64_t, 256> table(sizes_.is_static() ? 0 : sizes_.initial_table().size());
  if (sizes_.is_static()) {
    frame.sizes = sizes_.initial_table().data();
  } else {
    sizes_.evaluate(frame.cells.data(), table.data());
    frame.sizes = table.data();
  }
  for (const SizeIndex size : narrow_sizes_) {
    if (frame.sizes[size] > INT32_MAX) return run_wide(frame, owner != nullptr);
  }
  if (device_) frame.device = &*device_;
  const CurrentDevice current(frame.device);
  if (arena_bytes_ != kNoArena) frame.arena.acquire(frame.sizes[arena_bytes_], arena_demand_);
  for (const std::unique_ptr<Step>& step : steps_) step->run(frame);
  return outputs_.evaluate(frame);
}

Ref Program::run_wide(Frame& frame, bool is_boxed) const {
  const Ref runner = call(wide_runner_);
  const Ref inputs = Ref::own(PyList_New(input_count_));
  for (size_t i = 0; i < input_count_; ++i) {
    PyList_SET_ITEM(inputs.get(), i, frame.cells[i].object.release());
  }
  if (is_boxed) return call(attribute(runner.get(), "boxed").get(), inputs);
  return Ref::own(PyObject_Vectorcall(runner.get(), PySequence_Fast_ITEMS(inputs.get()),
                                      input_count_, nullptr));
}

}  // namespace mfusion
