#include "signature.h"

#include "tensor.h"

namespace mfusion {
namespace {

using Declaration = Signature::Declaration;
using Kind = Declaration::Kind;

bool is_contiguous(const dlpack::Tensor& tensor) {
  int64_t step = 1;
  for (int axis = tensor.rank; axis-- > 0; step *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return tensor.is_empty();
  }
  return true;
}

size_t count_inputs(const Declaration& declared) {
  size_t count = declared.kind == Kind::kTensor || declared.kind == Kind::kFloat;
  for (const Declaration& item : declared.items) count += count_inputs(item);
  return count;
}

// Python's `1 == 1.0 == True`, but each would be traced differently.
bool is_same_constant(PyObject* a, PyObject* b) {
  if (!Py_IS_TYPE(a, Py_TYPE(b))) return false;
  const int equal = PyObject_RichCompareBool(a, b, Py_EQ);
  if (equal < 0) throw PythonError{};
  return equal;
}

// `dict` has as many entries as the tuple `keys`.
bool has_key_order(PyObject* dict, PyObject* keys) {
  PyObject* key = nullptr;
  for (Py_ssize_t index = 0, cursor = 0; PyDict_Next(dict, &cursor, &key, nullptr); ++index) {
    if (index == PyTuple_GET_SIZE(keys) || !is_same_constant(key, PyTuple_GET_ITEM(keys, index))) {
      return false;
    }
  }
  return true;
}

Ref as_host_scalar(PyObject* number) {
  static PyObject* const float64 =
      attribute(Ref::own(PyImport_ImportModule("torch")).get(), "float64").release();
  const double value = PyFloat_AsDouble(number);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  const Ref no_axes = Ref::own(PyTuple_New(0));
  Allocation scalar = allocate(no_axes.get(), no_axes.get(), float64);
  *reinterpret_cast<double*>(scalar.data) = value;
  return std::move(scalar.tensor);
}

std::string quoted(const std::string& name) { return "'" + name + "'"; }

}  // namespace

bool describe_plain(PyObject* object, dlpack::Tensor& description) {
  return (Py_IS_TYPE(object, torch.tensor_type) || Py_IS_TYPE(object, torch.parameter_type)) &&
         try_describe(object, description);
}

Signature::Binding::Binding(const Signature& signature, size_t further_inputs)
    : sizes(signature.size_count()),
      choices(signature.choice_count()),
      inputs(signature.size_count() + signature.most_inputs_ + further_inputs),
      count(signature.size_count()) {}

void Signature::Binding::append(Ref input, bool is_tensor, bool is_as_traced) {
  inputs[count++] = {std::move(input), is_tensor, is_as_traced};
}

Declaration::Declaration(Fields fields)
    : kind(fields.choice<Kind>(
          {"tensor", "integer", "float", "constant", "optional", "sequence", "mapping"})),
      label(fields.text()),
      text(fields.text()),
      variable(fields.integer()),
      objects(fields.object()),
      items(fields.records<Declaration>()) {
  if (kind == Kind::kMapping) container_type = &PyDict_Type;
  if (kind == Kind::kSequence) {
    container_type = Fields(objects).text() == "list" ? &PyList_Type : &PyTuple_Type;
  }
  if (kind != Kind::kTensor) return;
  for (Fields each(objects); !each.done();) dtypes.push_back(to_dlpack(each.object()));
  place = fields.integer();
  axes = fields.records<Axis>();
}

Signature::Parameter::Parameter(Fields fields)
    : name(fields.object()),
      passing(fields.choice<Passing>({"positional", "either", "keyword"})),
      declaration(fields.tuple()) {
  Fields defaults = fields.tuple();
  fallback = defaults.done() ? nullptr : defaults.object();
}

Signature::Signature(Fields fields)
    : name_(fields.text()),
      parameters_(fields.records<Parameter>()),
      sizes_(fields.records<Size>()) {
  for (Fields names = fields.tuple(); !names.done();) choice_names_.push_back(names.text());
  places_ = fields.records<Place>();
  error_type_ = fields.object();
  describe_value_ = fields.object();
  for (const Parameter& parameter : parameters_) {
    most_positional_ += parameter.passing != Parameter::Passing::kKeyword;
    most_inputs_ += count_inputs(parameter.declaration);
  }
}

void Signature::bind(PyObject* const* arguments, size_t count, PyObject* keywords,
                     Binding& binding) const {
  if (count > most_positional_) {
    reject_call("takes " + std::to_string(most_positional_) + " positional arguments, but " +
                std::to_string(count) + " were given");
  }
  SmallArray<PyObject*, 16> values(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) values[i] = i < count ? arguments[i] : nullptr;
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    bind_keyword(PyTuple_GET_ITEM(keywords, i), arguments[count + i], values.data());
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Declaration& declared = parameters_[i].declaration;
    PyObject* value = values[i] ? values[i] : parameters_[i].fallback;
    if (!value) reject_call("is missing argument " + quoted(declared.label) + ": " + declared.text);
    check(declared, value, binding);
  }
  for (size_t i = 0; i < sizes_.size(); ++i) {
    binding.inputs[i].object = from_integer(binding.sizes[i].value);
  }
}

void Signature::bind_keyword(PyObject* name, PyObject* value, PyObject** values) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (PyUnicode_Compare(parameters_[i].name, name) != 0) continue;
    if (parameters_[i].passing == Parameter::Passing::kPositional) {
      reject_call("takes argument " + quoted(to_text(name)) + " by position only");
    }
    if (values[i]) reject_call("got argument " + quoted(to_text(name)) + " twice");
    values[i] = value;
    return;
  }
  std::string names;
  for (const Parameter& parameter : parameters_) {
    names += (names.empty() ? "" : ", ") + parameter.declaration.label;
  }
  reject_call("has no argument " + quoted(to_text(name)) + "; it takes (" + names + ")");
}

void Signature::check(const Declaration& declared, PyObject* value, Binding& binding) const {
  switch (declared.kind) {
    case Kind::kTensor:
      return check_tensor(declared, value, binding);
    case Kind::kInteger:
      if (!PyLong_Check(value) || PyBool_Check(value)) reject(declared, value);
      return bind_size(declared, value, declared.variable, to_integer(value), binding);
    case Kind::kFloat:
      if (!(PyFloat_Check(value) || PyLong_CheckExact(value))) reject(declared, value);
      return binding.append(as_host_scalar(value), false, PyFloat_Check(value));
    case Kind::kConstant:
      return check_constant(declared, value, binding);
    case Kind::kOptional:
      binding.choices[declared.variable] = {value == Py_None, &declared};
      if (value != Py_None) check(declared.items.at(0), value, binding);
      return;
    case Kind::kSequence:
    case Kind::kMapping:
      return check_items(declared, value, binding);
  }
}

void Signature::check_tensor(const Declaration& declared, PyObject* value, Binding& binding) const {
  dlpack::Tensor tensor;
  if (!describe_plain(value, tensor)) {
    binding.stranger = Ref::share(value);
    const bool is_tensor = PyObject_TypeCheck(value, torch.tensor_type);
    reject(declared, value, is_tensor ? "it must be a plain, strided tensor in memory" : "");
  }
  if (!place(declared.place).holds(tensor)) reject(declared, value, "the device differs");
  check_dtype(declared, value, tensor, binding);
  if (static_cast<size_t>(tensor.rank) != declared.axes.size()) {
    reject(declared, value, "the number of axes differs");
  }
  for (int position = 0; position < tensor.rank; ++position) {
    const Declaration::Axis& axis = declared.axes[position];
    const int64_t rest = tensor.shape[position] - axis.offset;
    if (axis.variable == kNone ? rest != 0 : axis.factor != 1 && rest % axis.factor != 0) {
      reject(declared, value, "axis " + std::to_string(position) + " has another size");
    }
    if (axis.variable == kNone) continue;
    const int64_t size = axis.factor == 1 ? rest : rest / axis.factor;
    bind_size(declared, value, axis.variable, size, binding);
  }
  binding.append(Ref::share(value), true, is_contiguous(tensor) && !holds(torch.is_neg, value));
}

void Signature::check_dtype(const Declaration& declared, PyObject* value,
                            const dlpack::Tensor& tensor, Binding& binding) const {
  const auto found = std::find(declared.dtypes.begin(), declared.dtypes.end(), tensor.dtype);
  if (found == declared.dtypes.end()) reject(declared, value, "the dtype differs");
  if (declared.variable == kNone) return;
  Variable& choice = binding.choices[declared.variable];
  if (!choice.source) choice = {found - declared.dtypes.begin(), &declared};
  if (choice.value != found - declared.dtypes.begin()) {
    reject(declared, value,
           "argument " + quoted(choice.source->label) + " made " +
               choice_names_[declared.variable] + " " +
               to_text(PyTuple_GET_ITEM(declared.objects, choice.value)));
  }
}

void Signature::check_constant(const Declaration& declared, PyObject* value,
                               Binding& binding) const {
  for (Py_ssize_t i = 0; i < PyTuple_Size(declared.objects); ++i) {
    if (!is_same_constant(PyTuple_GET_ITEM(declared.objects, i), value)) continue;
    binding.choices[declared.variable] = {i, &declared};
    return;
  }
  reject(declared, value);
}

void Signature::check_items(const Declaration& declared, PyObject* value, Binding& binding) const {
  const bool is_mapping = declared.kind == Kind::kMapping;
  if (!(is_mapping ? PyDict_Check(value) : PyTuple_Check(value) || PyList_Check(value)) ||
      static_cast<size_t>(PyObject_Length(value)) != declared.items.size()) {
    reject(declared, value);
  }
  if (!Py_IS_TYPE(value, declared.container_type)) binding.container_mismatches |= Binding::kType;
  if (is_mapping && !has_key_order(value, declared.objects)) {
    binding.container_mismatches |= Binding::kKeyOrder;
  }
  for (size_t i = 0; i < declared.items.size(); ++i) {
    const Ref item = is_mapping
                         ? Ref::share(PyDict_GetItem(value, PyTuple_GET_ITEM(declared.objects, i)))
                         : Ref::own(PySequence_GetItem(value, i));
    if (!item) reject(declared, value);
    check(declared.items[i], item.get(), binding);
  }
}

void Signature::bind_size(const Declaration& declared, PyObject* value, int64_t variable,
                          int64_t size, Binding& binding) const {
  Variable& bound = binding.sizes[variable];
  const Size& limits = sizes_[variable];
  if (!bound.source) bound = {size, &declared};
  if (bound.value == size && limits.least <= size && size <= limits.most) return;
  const std::string found = limits.name + " is " + std::to_string(size) + " here, but ";
  if (bound.value != size) {
    reject(declared, value,
           found + std::to_string(bound.value) + " in argument " + quoted(bound.source->label));
  }
  reject(declared, value,
         found + (size < limits.least ? "must be at least " + std::to_string(limits.least)
                                      : "must be at most " + std::to_string(limits.most)));
}

void Signature::reject(const Declaration& declared, PyObject* value,
                       const std::string& reason) const {
  reject_call("argument " + quoted(declared.label) + " is declared " + declared.text +
              ", but got " + to_text(call(describe_value_, value).get()) +
              (reason.empty() ? "" : ": " + reason));
}

void Signature::reject_call(const std::string& reason) const {
  fail(error_type_, name_ + "() " + reason);
}

}  // namespace mfusion
