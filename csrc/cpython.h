// The CPython API with C++ ownership and errors.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>
#include <string>
#include <utility>

namespace mfusion {

// Thrown once Python's error indicator is set.
struct PythonError {};

[[noreturn]] inline void fail(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw PythonError{};
}

// An owned reference, or none.
class Ref {
 public:
  Ref() = default;
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    Py_XDECREF(std::exchange(object_, other.release()));
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // Takes the result of an API function, for which null means an error.
  static Ref own(PyObject* object) {
    if (!object) throw PythonError{};
    return Ref(object);
  }
  static Ref share(PyObject* object) { return Ref(Py_XNewRef(object)); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject* object) : object_(object) {}

  PyObject* object_ = nullptr;
};

inline PyObject* borrow(PyObject* object) { return object; }
inline PyObject* borrow(const Ref& object) { return object.get(); }

template <typename... Arguments>
Ref call(PyObject* function, const Arguments&... arguments) {
  PyObject* stack[] = {nullptr, borrow(arguments)...};
  return Ref::own(PyObject_Vectorcall(
      function, stack + 1, sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

template <typename... Arguments>
bool holds(PyObject* predicate, const Arguments&... arguments) {
  return call(predicate, arguments...).get() == Py_True;
}

inline Ref attribute(PyObject* object, const char* name) {
  return Ref::own(PyObject_GetAttrString(object, name));
}

inline Ref from_integer(int64_t value) { return Ref::own(PyLong_FromLongLong(value)); }

inline int64_t to_integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline std::string to_text(PyObject* object) {
  const Ref text = Ref::own(PyObject_Str(object));
  const char* characters = PyUnicode_AsUTF8(text.get());
  if (!characters) throw PythonError{};
  return characters;
}

// Runs the body of a destructor. Python cannot be called while an error is on its way out.
template <typename Body>
void clean_up(Body body) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  try {
    body();
  } catch (const PythonError&) {
    PyErr_WriteUnraisable(nullptr);
  }
  PyErr_Restore(type, value, traceback);
}

// Runs the body of a function that Python calls, which must not let a C++ exception out.
template <typename Body>
PyObject* entry_point(Body body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

}  // namespace mfusion
