#include "dispatcher.h"

#include "overlap.h"
#include "tensor.h"

namespace mfusion {
namespace {

template <typename Item>
Ref tuple_of(size_t count, Item item) {
  Ref tuple = Ref::own(PyTuple_New(count));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.get(), i, item(i).release());
  return tuple;
}

// Whatever its strides, and without a lazy negation. Autograd follows it.
Ref contiguous_copy(PyObject* tensor) {
  const Ref dense = call(attribute(tensor, "contiguous").get());
  return call(attribute(dense.get(), "resolve_neg").get());
}

bool requires_gradient(PyObject* tensor) {
  static PyObject* const name = Ref::own(PyUnicode_InternFromString("requires_grad")).release();
  return Ref::own(PyObject_GetAttr(tensor, name)).get() == Py_True;
}

}  // namespace

Dispatcher::Held::Held(Fields fields)
    : table(fields.object()),
      key(fields.object()),
      dtype(to_dlpack(fields.object())),
      place(fields.tuple()),
      shape(fields.integers()),
      strides(fields.integers()),
      has_layout(fields.object()) {}

Dispatcher::Variant::Variant(Fields fields)
    : choices(fields.integers()),
      least(fields.integers()),
      most(fields.integers()),
      conditions(fields.records<Expression>()),
      differentiable(fields.integers()),
      with_gradient(fields.integers()),
      without_gradient(fields.integers()),
      aliases(fields.integers()),
      updated(fields.integers()),
      laid_out(fields.integers()),
      outputs(fields.tuple()),
      body(fields.object()),
      container_properties(fields.integer()),
      zero_offset_inputs(fields.integers()) {}

Dispatcher::Dispatcher(Fields fields)
    : signature_(fields.tuple()),
      guard_(fields.tuple()),
      held_(fields.records<Held>()),
      variants_(fields.records<Variant>()),
      otherwise_(fields.object()),
      increment_version_(fields.object()),
      is_write_tracked_(fields.object()),
      is_traced_tensor_(fields.object()) {
  if (is_write_tracked_ == Py_None) is_write_tracked_ = nullptr;
}

Ref Dispatcher::call(PyObject* const* arguments, size_t count, PyObject* keywords) const {
  Binding binding(signature_, held_.size());
  const bool is_bound = bind(arguments, count, keywords, binding);
  SmallArray<int64_t, 16> sizes(signature_.size_count());
  for (size_t i = 0; i < signature_.size_count(); ++i) sizes[i] = binding.sizes[i].value;

  const char* obstacle = is_bound ? "state" : "traced";
  std::vector<int64_t> needing;
  if (is_bound && guard_.check() && append_held(binding)) {
    obstacle = "variant";
    needing = needing_gradients(binding);
    Frame frame(0);
    frame.sizes = sizes.data();
    for (const Variant& variant : variants_) {
      if (!variant.covers(binding, frame, needing)) continue;
      const bool containers_match = !(variant.container_properties & binding.container_mismatches);
      if (containers_match && takes_memory(variant, binding)) {
        return run(variant, binding, sizes.data());
      }
      obstacle = containers_match ? "memory" : "container";
      break;
    }
  }
  const size_t all = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  return mfusion::call(
      otherwise_, Ref::own(PyUnicode_FromString(obstacle)),
      tuple_of(signature_.choice_count(),
               [&](size_t i) { return from_integer(binding.choices[i].value); }),
      tuple_of(binding.count, [&](size_t i) { return Ref::share(binding.inputs[i].object.get()); }),
      tuple_of(needing.size(), [&](size_t i) { return from_integer(needing[i]); }),
      tuple_of(all, [&](size_t i) { return Ref::share(arguments[i]); }),
      keywords ? Ref::share(keywords) : Ref::own(PyTuple_New(0)));
}

// False if the caller is itself being traced, so that the function has to be traced with it.
bool Dispatcher::bind(PyObject* const* arguments, size_t count, PyObject* keywords,
                      Binding& binding) const {
  try {
    signature_.bind(arguments, count, keywords, binding);
    return true;
  } catch (const PythonError&) {
    if (!binding.stranger) throw;
    bool is_traced = false;
    clean_up([&] { is_traced = holds(is_traced_tensor_, binding.stranger); });
    if (!is_traced) throw;
    PyErr_Clear();
    binding.count = 0;
    return false;
  }
}

bool Dispatcher::append_held(Binding& binding) const {
  for (const Held& held : held_) {
    PyObject* object = PyDict_GetItemWithError(held.table, held.key);
    if (object && is_write_tracked_ && holds(is_write_tracked_, object)) {
      if (!holds(held.has_layout, object)) return false;
      binding.append(Ref::share(object), true);
      continue;
    }
    dlpack::Tensor tensor;
    if (!object || !describe_plain(object, tensor) || !(tensor.dtype == held.dtype) ||
        !held.place.holds(tensor) ||
        !std::equal(held.shape.begin(), held.shape.end(), tensor.shape,
                    tensor.shape + tensor.rank)) {
      return false;
    }
    for (int axis = 0; axis < tensor.rank && !tensor.is_empty(); ++axis) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] != held.strides[axis]) return false;
    }
    binding.append(Ref::share(object), true);
  }
  return true;
}

std::vector<int64_t> Dispatcher::needing_gradients(const Binding& binding) const {
  std::vector<int64_t> needing;
  for (size_t i = 0; i < binding.count; ++i) {
    const Binding::Input& input = binding.inputs[i];
    if (input.is_tensor && requires_gradient(input.object.get())) {
      if (needing.empty() && !holds(torch.is_grad_enabled)) break;  // asking is dear
      needing.push_back(i);
    }
  }
  return needing;
}

bool Dispatcher::Variant::covers(const Binding& binding, Frame& frame,
                                 const std::vector<int64_t>& needing) const {
  for (size_t i = 0; i < choices.size(); ++i) {
    if (binding.choices[i].value != choices[i]) return false;
  }
  for (size_t i = 0; i < least.size(); ++i) {
    if (frame.sizes[i] < least[i] || frame.sizes[i] > most[i]) return false;
  }
  for (const int64_t index : with_gradient) {
    if (!requires_gradient(binding.inputs[index].object.get())) return false;
  }
  for (const int64_t index : without_gradient) {
    if (requires_gradient(binding.inputs[index].object.get())) return false;
  }
  return needing.empty() == differentiable.empty() && covers_aliases(binding) &&
         std::includes(differentiable.begin(), differentiable.end(), needing.begin(),
                       needing.end()) &&
         std::all_of(conditions.begin(), conditions.end(), [&](const Expression& condition) {
           return condition.evaluate(frame).get() == Py_True;
         });
}

// `aliases` ends with the last argument. An argument's alias is a held tensor or another argument.
bool Dispatcher::Variant::covers_aliases(const Binding& binding) const {
  for (size_t index = 0; index < aliases.size(); ++index) {
    if (!binding.inputs[index].is_tensor) continue;
    size_t last_index = binding.count - 1;
    while (binding.inputs[last_index].object.get() != binding.inputs[index].object.get()) {
      --last_index;
    }
    if (static_cast<int64_t>(last_index) != aliases[index]) return false;
  }
  return true;
}

bool Dispatcher::takes_memory(const Variant& variant, const Binding& binding) const {
  for (const int64_t position : variant.laid_out) {
    if (!binding.inputs[position].is_as_traced) return false;
  }
  for (const int64_t index : variant.zero_offset_inputs) {
    const Ref offset = mfusion::call(torch.storage_offset, binding.inputs[index].object);
    if (to_integer(offset.get()) != 0) return false;
  }
  if (variant.updated.empty()) return true;
  SmallArray<PyObject*, 64> inputs(binding.count);
  for (size_t i = 0; i < binding.count; ++i) inputs[i] = binding.inputs[i].object.get();
  return !overlaps(inputs.data(), binding.count, variant.updated, is_write_tracked_);
}

Ref Dispatcher::run(const Variant& variant, const Binding& binding, const int64_t* sizes) const {
  const auto given = [&](size_t position) { return binding.inputs[position].object.get(); };
  std::vector<Ref> copies;
  SmallArray<PyObject*, 64> inputs(binding.count);
  for (size_t i = 0; i < binding.count; ++i) {
    inputs[i] = binding.inputs[i].is_as_traced || !binding.inputs[i].is_tensor
                    ? given(i)
                    : copies.emplace_back(contiguous_copy(given(i))).get();
  }
  // Kernels write to memory directly, so autograd has to be told.
  const std::vector<int64_t>& updated = variant.updated;
  if (!updated.empty()) {
    mfusion::call(increment_version_, tuple_of(updated.size(), [&](size_t i) {
                    return Ref::share(given(updated[i]));
                  }));
  }
  const Ref results =
      Ref::own(PyObject_Vectorcall(variant.body, inputs.data(), binding.count, nullptr));
  for (const int64_t i : updated) {
    if (inputs[i] != given(i)) mfusion::call(torch.copy, given(i), inputs[i]);
  }

  Fields items(results.get());
  Frame frame(binding.count + PyTuple_GET_SIZE(results.get()));
  frame.sizes = sizes;
  for (size_t i = 0; i < binding.count; ++i) frame.cells[i].object = Ref::share(given(i));
  for (size_t i = binding.count; !items.done(); ++i) {
    frame.cells[i].object = Ref::share(items.object());
  }
  return variant.outputs.evaluate(frame);
}

}  // namespace mfusion
