#include "guard.h"

namespace mfusion {
namespace {

// Writes to watched dicts, in total and by a hash of the dict's address. A collision only causes a
// redundant comparison. The GIL protects the counters.
constexpr size_t kBucketCount = 4093;
uint64_t total_write_count = 0;
uint64_t write_counts[kBucketCount] = {};

uint64_t& get_write_count(PyObject* dict) {
  return write_counts[reinterpret_cast<uintptr_t>(dict) % kBucketCount];
}

int count_write(PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
  ++total_write_count;
  ++get_write_count(dict);
  return 0;
}

// Returns false if writes to `dict` may go unreported. It is then compared on every call.
bool watch_dict(PyObject* dict) {
#if PY_MINOR_VERSION == 13
  // Python 3.13.0 writes an instance's inline attribute values without notifying the watchers.
  if (reinterpret_cast<PyDictObject*>(dict)->ma_values) return false;
#endif
  static const int watcher_id = PyDict_AddWatcher(count_write);
  if (watcher_id >= 0 && PyDict_Watch(watcher_id, dict) == 0) return true;
  PyErr_Clear();
  return false;
}

// The result is borrowed from `owner`, which is a dict or a class.
PyObject* get_dict(PyObject* owner) {
  if (PyDict_Check(owner)) return owner;
  if (!PyType_Check(owner)) fail(PyExc_TypeError, "malformed guard: expected a dict or a class");
  return Ref::own(PyType_GetDict(reinterpret_cast<PyTypeObject*>(owner))).get();
}

// Both arguments are lists or tuples.
bool have_identical_items(PyObject* actual, PyObject* expected) {
  PyObject** actual_items = PySequence_Fast_ITEMS(actual);
  PyObject** expected_items = PySequence_Fast_ITEMS(expected);
  return std::equal(actual_items, actual_items + Py_SIZE(actual), expected_items,
                    expected_items + Py_SIZE(expected));
}

}  // namespace

Guard::DictRecord::DictRecord(Fields fields)
    : dict(get_dict(fields.object())),
      is_complete(fields.integer()),
      keys(fields.object()),
      values(fields.object()),
      write_count(watch_dict(dict) ? &get_write_count(dict) : nullptr) {}

Guard::Guard(Fields fields)
    : any_value_(fields.object()),
      absent_(fields.object()),
      dicts_(fields.records<DictRecord>()),
      instances_(fields.records<InstanceRecord>()),
      functions_(fields.records<FunctionRecord>()),
      lists_(fields.records<ContentsRecord>()),
      cells_(fields.records<ContentsRecord>()),
      getters_(fields.records<GetterRecord>()),
      are_all_dicts_watched_(std::all_of(dicts_.begin(), dicts_.end(), [](const auto& record) {
        return record.write_count != nullptr;
      })) {}

bool Guard::check() const {
  if (checked_total_write_count_ != total_write_count && !check_dicts()) return false;
  for (const InstanceRecord& record : instances_) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(record.instance)) != record.type) return false;
    if (record.dict != Py_None &&
        Ref::own(PyObject_GenericGetDict(record.instance, nullptr)).get() != record.dict) {
      return false;
    }
  }
  for (const FunctionRecord& record : functions_) {
    PyObject* defaults = PyFunction_GET_DEFAULTS(record.function);
    if (PyFunction_GET_CODE(record.function) != record.code ||
        (defaults ? defaults : Py_None) != record.defaults) {
      return false;
    }
  }
  for (const ContentsRecord& record : lists_) {
    if (!have_identical_items(record.source, record.expected)) return false;
  }
  for (const ContentsRecord& record : cells_) {
    PyObject* value = PyCell_GET(record.source);
    if ((value ? value : absent_) != record.expected) return false;
  }
  return std::all_of(getters_.begin(), getters_.end(),
                     [](const GetterRecord& record) { return record.check(); });
}

bool Guard::check_dicts() const {
  const uint64_t initial_total = total_write_count;
  for (const DictRecord& record : dicts_) {
    if (record.write_count && *record.write_count == record.checked_write_count) continue;
    const uint64_t initial_count = record.write_count ? *record.write_count : 0;
    if (!check_entries(record)) return false;
    record.checked_write_count = initial_count;
  }
  if (are_all_dicts_watched_) checked_total_write_count_ = initial_total;
  return true;
}

bool Guard::check_entries(const DictRecord& record) const {
  const Py_ssize_t key_count = PyTuple_GET_SIZE(record.keys);
  if (record.is_complete && PyDict_GET_SIZE(record.dict) != key_count) return false;
  for (Py_ssize_t index = 0, cursor = 0; index < key_count; ++index) {
    PyObject *key = PyTuple_GET_ITEM(record.keys, index), *value = nullptr;
    if (record.is_complete) {
      PyObject* actual_key = nullptr;
      if (!PyDict_Next(record.dict, &cursor, &actual_key, &value) || actual_key != key) {
        return false;
      }
    } else if (!(value = PyDict_GetItemWithError(record.dict, key)) && PyErr_Occurred()) {
      throw PythonError{};
    }
    PyObject* expected = PyTuple_GET_ITEM(record.values, index);
    if (expected != any_value_ && expected != (value ? value : absent_)) return false;
  }
  return true;
}

bool Guard::GetterRecord::check() const {
  const Ref actual = call(getter);
  if (actual.get() == expected) return true;
  if (comparison == Comparison::kIdentity || !Py_IS_TYPE(actual.get(), Py_TYPE(expected))) {
    return false;
  }
  if (comparison == Comparison::kItems) return have_identical_items(actual.get(), expected);
  const int is_equal = PyObject_RichCompareBool(actual.get(), expected, Py_EQ);
  if (is_equal < 0) throw PythonError{};
  return is_equal;
}

}  // namespace mfusion
