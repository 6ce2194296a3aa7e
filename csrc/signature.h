// Checks the arguments of a typed function. typed/signature.py writes the declarations.
#pragma once

#include "dlpack.h"
#include "fields.h"
#include "small_array.h"

namespace mfusion {

// A device as DLPack reports it.
struct Place {
  explicit Place(Fields fields) : type(fields.integer()), index(fields.integer()) {}

  bool holds(const dlpack::Tensor& tensor) const {
    return tensor.device_type == type && (type == dlpack::kCpu || tensor.device_id == index);
  }

  int64_t type, index;
};

// False for a subclass, which may mean anything by its memory, and for a tensor that has none.
bool describe_plain(PyObject* object, dlpack::Tensor& description);

class Signature {
 public:
  struct Declaration;

  // A size or a choice, and the argument that fixed it.
  struct Variable {
    int64_t value = 0;
    const Declaration* source = nullptr;
  };

  // What the arguments of one call came to.
  struct Binding {
    Binding(const Signature& signature, size_t further_inputs);

    void append(Ref input, bool is_tensor, bool is_as_traced = true);

    // The ways in which an accepted container may differ from its declaration.
    enum ContainerProperty { kType = 1, kKeyOrder = 2 };

    struct Input {
      Ref object;
      bool is_tensor = false;
      bool is_as_traced = true;  // false for a non-contiguous tensor, and an int passed as a float
    };

    SmallArray<Variable, 16> sizes;
    SmallArray<Variable, 16> choices;
    SmallArray<Input, 64> inputs;  // the sizes, then the tensors and floats
    size_t count;
    int64_t container_mismatches = 0;  // `ContainerProperty` bits
    Ref stranger;                      // an argument that was refused for being no plain tensor
  };

  struct Declaration {
    enum class Kind { kTensor, kInteger, kFloat, kConstant, kOptional, kSequence, kMapping };

    // A size is `factor * sizes[variable] + offset`, or else `offset`.
    struct Axis {
      explicit Axis(Fields fields)
          : variable(fields.integer()), factor(fields.integer()), offset(fields.integer()) {}

      int64_t variable, factor, offset;
    };

    explicit Declaration(Fields fields);

    Kind kind;
    std::string label;  // such as `x` or `pair[0]`
    std::string text;
    int64_t variable = kNone;     // the size of an integer, or else a choice
    PyObject* objects = nullptr;  // a tuple of dtypes, of constants or of keys
    std::vector<dlpack::DataType> dtypes;
    int64_t place = 0;
    std::vector<Axis> axes;
    std::vector<Declaration> items;
    PyTypeObject* container_type = nullptr;
  };

  explicit Signature(Fields fields);

  // Raises if the arguments are not as declared.
  void bind(PyObject* const* arguments, size_t count, PyObject* keywords, Binding& binding) const;

  size_t size_count() const { return sizes_.size(); }
  size_t choice_count() const { return choice_names_.size(); }
  const Place& place(int64_t position) const { return places_.at(position); }

 private:
  static constexpr int64_t kNone = -1;

  struct Size {
    explicit Size(Fields fields)
        : name(fields.text()), least(fields.integer()), most(fields.integer()) {}

    std::string name;
    int64_t least, most;
  };

  struct Parameter {
    enum class Passing { kPositional, kEither, kKeyword };

    explicit Parameter(Fields fields);

    PyObject* name;
    Passing passing;
    PyObject* fallback;  // the default, or null
    Declaration declaration;
  };

  void bind_keyword(PyObject* name, PyObject* value, PyObject** values) const;
  void check(const Declaration& declared, PyObject* value, Binding& binding) const;
  void check_tensor(const Declaration& declared, PyObject* value, Binding& binding) const;
  void check_dtype(const Declaration& declared, PyObject* value, const dlpack::Tensor& tensor,
                   Binding& binding) const;
  void check_constant(const Declaration& declared, PyObject* value, Binding& binding) const;
  void check_items(const Declaration& declared, PyObject* value, Binding& binding) const;
  void bind_size(const Declaration& declared, PyObject* value, int64_t variable, int64_t size,
                 Binding& binding) const;
  [[noreturn]] void reject(const Declaration& declared, PyObject* value,
                           const std::string& reason = "") const;
  [[noreturn]] void reject_call(const std::string& reason) const;

  std::string name_;
  std::vector<Parameter> parameters_;
  std::vector<Size> sizes_;
  std::vector<std::string> choice_names_;
  std::vector<Place> places_;
  PyObject* error_type_;
  PyObject* describe_value_;  // words for an argument, in an error
  size_t most_positional_ = 0;
  size_t most_inputs_ = 0;
};

}  // namespace mfusion
