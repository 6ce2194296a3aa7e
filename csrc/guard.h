// Checks that the Python state which a trace read is unchanged. typed/guards.py writes the records.
#pragma once

#include "fields.h"

namespace mfusion {

class Guard {
 public:
  explicit Guard(Fields fields);

  bool check() const;

 private:
  // Entries of a dict or of a class. They are compared only after the dict watcher reports a write.
  struct DictRecord {
    explicit DictRecord(Fields fields);

    PyObject* dict;
    bool is_complete;  // `keys` lists every key, in insertion order
    PyObject *keys, *values;
    const uint64_t* write_count;  // null if the dict is not watched
    mutable uint64_t checked_write_count = UINT64_MAX;
  };

  // An assignment to `__class__` or `__dict__` notifies no watcher.
  struct InstanceRecord {
    explicit InstanceRecord(Fields fields)
        : instance(fields.object()), type(fields.object()), dict(fields.object()) {}

    PyObject *instance, *type, *dict;
  };

  struct FunctionRecord {
    explicit FunctionRecord(Fields fields)
        : function(fields.object()), code(fields.object()), defaults(fields.object()) {}

    PyObject *function, *code, *defaults;
  };

  // A list and a tuple of its items, or a closure cell and its value.
  struct ContentsRecord {
    explicit ContentsRecord(Fields fields) : source(fields.object()), expected(fields.object()) {}

    PyObject *source, *expected;
  };

  // A callable without parameters, and its result.
  struct GetterRecord {
    enum class Comparison { kIdentity, kItems, kEquality };

    explicit GetterRecord(Fields fields)
        : getter(fields.object()),
          expected(fields.object()),
          comparison(fields.choice<Comparison>({"identity", "items", "equality"})) {}

    bool check() const;

    PyObject *getter, *expected;
    Comparison comparison;
  };

  bool check_dicts() const;
  bool check_entries(const DictRecord& record) const;

  PyObject* any_value_;  // as an expected value, it matches every value
  PyObject* absent_;     // as an expected value, it matches a missing key or an empty cell
  std::vector<DictRecord> dicts_;
  std::vector<InstanceRecord> instances_;
  std::vector<FunctionRecord> functions_;
  std::vector<ContentsRecord> lists_, cells_;
  std::vector<GetterRecord> getters_;
  bool are_all_dicts_watched_;
  mutable uint64_t checked_total_write_count_ = UINT64_MAX;
};

}  // namespace mfusion
