// Reads the nested tuples in which runtime/launcher.py describes a program.
#pragma once

#include "cpython.h"

#include <algorithm>
#include <optional>
#include <vector>

namespace mfusion {

// Hands out a tuple's items in order. The objects are borrowed: a Runner owns its whole
// description, which is thus the only reference that it has to show to the garbage collector.
class Fields {
 public:
  explicit Fields(PyObject* tuple) : tuple_(tuple) {
    if (!PyTuple_Check(tuple)) fail(PyExc_TypeError, "malformed program: expected a tuple");
  }

  PyObject* object() {
    if (done()) fail(PyExc_TypeError, "malformed program: a field is missing");
    return PyTuple_GET_ITEM(tuple_, position_++);
  }
  int64_t integer() { return to_integer(object()); }
  std::string text() { return to_text(object()); }
  Fields tuple() { return Fields(object()); }
  bool done() const { return position_ == PyTuple_GET_SIZE(tuple_); }

  template <typename Target>
  Target* address() {
    return reinterpret_cast<Target*>(integer());
  }

  // Reads a tuple, or None.
  template <typename Record>
  std::optional<Record> optional() {
    PyObject* item = object();
    return item == Py_None ? std::nullopt : std::optional<Record>(std::in_place, Fields(item));
  }

  // Reads one of `names`, which are in the order of the enumerators.
  template <typename Enum>
  Enum choice(std::initializer_list<const char*> names) {
    const std::string name = text();
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) fail(PyExc_TypeError, "malformed program: unknown " + name);
    return static_cast<Enum>(found - names.begin());
  }

  std::vector<int64_t> integers() {
    std::vector<int64_t> values;
    for (Fields items = tuple(); !items.done();) values.push_back(items.integer());
    return values;
  }

  // Reads a tuple of tuples, each through `parse`.
  template <typename Parse>
  auto each(Parse parse) {
    std::vector<decltype(parse(*this))> values;
    for (Fields items = tuple(); !items.done();) values.push_back(parse(items.tuple()));
    return values;
  }

  template <typename Record>
  std::vector<Record> records() {
    return each([](Fields fields) { return Record(fields); });
  }

 private:
  PyObject* tuple_;
  Py_ssize_t position_ = 0;
};

}  // namespace mfusion
