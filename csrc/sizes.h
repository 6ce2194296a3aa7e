// Evaluates all the sizes of a program from its inputs. runtime/size_program.py writes these.
#pragma once

#include "fields.h"
#include "frame.h"

namespace mfusion {

class SizeProgram {
 public:
  explicit SizeProgram(Fields fields);

  bool is_static() const { return sources_.empty(); }
  // The table before a call: constants in place, and zeros elsewhere.
  const std::vector<int64_t>& initial_table() const { return initial_table_; }
  void evaluate(const Cell* inputs, int64_t* table) const;

 private:
  struct Source {
    enum class Kind { kValue, kSize, kStride };

    explicit Source(Fields fields);
    int64_t read(PyObject* object) const;

    SizeIndex result;
    Kind kind;
    CellIndex input;
    int64_t axis;
    std::string label;
  };

  struct Operation {
    enum class Kind { kAdd, kMul, kFloorDiv, kMax, kMin, kAtLeast };

    explicit Operation(Fields fields);
    int64_t apply(int64_t a, int64_t b) const;

    SizeIndex result;
    Kind kind;
    SizeIndex left;
    SizeIndex right;
  };

  std::vector<int64_t> initial_table_;
  std::vector<Source> sources_;
  std::vector<Operation> operations_;
};

}  // namespace mfusion
