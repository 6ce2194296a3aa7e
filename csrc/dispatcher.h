// A call of a typed function: checks the arguments, and runs the variant that holds for them.
// typed/function.py describes it, and takes over whatever needs Python.
#pragma once

#include "expression.h"
#include "guard.h"
#include "signature.h"

namespace mfusion {

class Dispatcher {
 public:
  explicit Dispatcher(Fields fields);

  Ref call(PyObject* const* arguments, size_t count, PyObject* keywords) const;

 private:
  using Binding = Signature::Binding;

  // A tensor that the function holds. It is looked up on each call, as it may have been replaced.
  struct Held {
    explicit Held(Fields fields);

    PyObject *table, *key;
    dlpack::DataType dtype;
    Place place;
    std::vector<int64_t> shape, strides;
    PyObject* has_layout;  // the same check in Python, which does not take the tensor's address
  };

  // Positions count the inputs of `body`: the sizes, the arguments, and the held tensors.
  struct Variant {
    explicit Variant(Fields fields);

    bool covers(const Binding& binding, Frame& frame, const std::vector<int64_t>& needing) const;
    bool covers_aliases(const Binding& binding) const;

    std::vector<int64_t> choices;
    std::vector<int64_t> least, most;     // of each size
    std::vector<Expression> conditions;   // on the sizes; one may need the ones before it to hold
    std::vector<int64_t> differentiable;  // sorted; empty in a variant for inference
    std::vector<int64_t> with_gradient, without_gradient;  // the trace read their `requires_grad`
    std::vector<int64_t> aliases;  // for each argument, the last identical input; empty if not read
    std::vector<int64_t> updated;
    std::vector<int64_t> laid_out;  // a contiguous copy cannot stand in for these
    Expression outputs;             // its cells are the inputs, and then the results
    PyObject* body;
    int64_t container_properties;  // the `Binding::ContainerProperty` bits that the trace read
    std::vector<int64_t> zero_offset_inputs;
  };

  bool bind(PyObject* const* arguments, size_t count, PyObject* keywords, Binding& binding) const;
  bool append_held(Binding& binding) const;
  std::vector<int64_t> needing_gradients(const Binding& binding) const;
  bool takes_memory(const Variant& variant, const Binding& binding) const;
  Ref run(const Variant& variant, const Binding& binding, const int64_t* sizes) const;

  Signature signature_;
  Guard guard_;
  std::vector<Held> held_;
  std::vector<Variant> variants_;
  PyObject* otherwise_;
  PyObject* increment_version_;
  // Null without `freeze=True`. Taking the address of a tracked weight would count as a write.
  PyObject* is_write_tracked_;
  PyObject* is_traced_tensor_;  // whether a trace or a transform of the caller made a tensor
};

}  // namespace mfusion
