#include "sizes.h"

#include <algorithm>

#include "tensor.h"

namespace mfusion {

SizeProgram::SizeProgram(Fields fields)
    : initial_table_(fields.integers()),
      sources_(fields.records<Source>()),
      operations_(fields.records<Operation>()) {}

void SizeProgram::evaluate(const Cell* inputs, int64_t* table) const {
  std::copy(initial_table_.begin(), initial_table_.end(), table);
  for (const Source& source : sources_) {
    table[source.result] = source.read(inputs[source.input].object.get());
  }
  for (const Operation& operation : operations_) {
    table[operation.result] = operation.apply(table[operation.left], table[operation.right]);
  }
}

SizeProgram::Source::Source(Fields fields)
    : result(fields.integer()),
      kind(fields.choice<Kind>({"value", "size", "stride"})),
      input(fields.integer()),
      axis(fields.integer()),
      label("input " + std::to_string(input)) {}

int64_t SizeProgram::Source::read(PyObject* object) const {
  if (kind == Kind::kValue) {
    if (PyIndex_Check(object)) return to_integer(object);
    fail(PyExc_TypeError, label + " must be an integer, not " + Py_TYPE(object)->tp_name);
  }
  const dlpack::Tensor tensor = describe(object, label);
  if (axis >= tensor.rank) {
    fail(PyExc_RuntimeError, label + " has " + std::to_string(tensor.rank) +
                                 " dimensions, fewer than the graph was compiled for");
  }
  return (kind == Kind::kSize ? tensor.shape : tensor.strides)[axis];
}

SizeProgram::Operation::Operation(Fields fields)
    : result(fields.integer()),
      kind(fields.choice<Kind>({"add", "mul", "floor_div", "max", "min", "at_least"})),
      left(fields.integer()),
      right(fields.integer()) {}

int64_t SizeProgram::Operation::apply(int64_t a, int64_t b) const {
  int64_t value;
  switch (kind) {
    case Kind::kAdd:
      if (__builtin_add_overflow(a, b, &value)) break;
      return value;
    case Kind::kMul:
      if (__builtin_mul_overflow(a, b, &value)) break;
      return value;
    case Kind::kFloorDiv:
      if (b == 0) fail(PyExc_ZeroDivisionError, "a size is divided by zero");
      if (a == INT64_MIN && b == -1) break;
      return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case Kind::kMax:
      return std::max(a, b);
    case Kind::kMin:
      return std::min(a, b);
    case Kind::kAtLeast:
      if (a >= b) return a;
      fail(PyExc_RuntimeError, "a size is " + std::to_string(a) +
                                   ", but the graph was compiled for at least " +
                                   std::to_string(b));
  }
  fail(PyExc_RuntimeError, "a size overflows 64 bits");
}

}  // namespace mfusion
