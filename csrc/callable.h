// Makes a Python type out of a C++ class that is called through vectorcall.
#pragma once

#include "fields.h"

#include <structmember.h>

#include <memory>

namespace mfusion {

// `Body` is built from the constructor's arguments, which it may borrow, and has the method
// `Ref call(PyObject* const* arguments, size_t count, PyObject* keywords)`.
template <typename Body>
struct Callable {
  PyObject header;
  vectorcallfunc vectorcall;
  PyObject* attributes;  // Dynamo and AOTAutograd tag the functions that they are given
  PyObject* weak_references;
  PyObject* constructor_arguments;
  Body* body;

  static Callable& from(PyObject* self) { return *reinterpret_cast<Callable*>(self); }

  static Ref make_type(const char* name, PyMethodDef* methods) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Callable, vectorcall), READONLY, nullptr},
        {"__dictoffset__", T_PYSSIZET, offsetof(Callable, attributes), READONLY, nullptr},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Callable, weak_references), READONLY, nullptr},
        {}};
    static PyGetSetDef properties[] = {
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                           {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                           {Py_tp_members, members},
                           {Py_tp_getset, properties},
                           {Py_tp_methods, methods},
                           {}};
    PyType_Spec spec = {name, sizeof(Callable), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                            Py_TPFLAGS_IMMUTABLETYPE,
                        slots};
    return Ref::own(PyType_FromSpec(&spec));
  }

 private:
  static PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
    return entry_point([&] {
      if (keywords && PyDict_Size(keywords) != 0) {
        fail(PyExc_TypeError, std::string(type->tp_name) + " takes no keyword arguments");
      }
      auto body = std::make_unique<Body>(Fields(arguments));
      Ref self = Ref::own(type->tp_alloc(type, 0));
      from(self.get()).vectorcall = invoke;
      from(self.get()).constructor_arguments = Py_NewRef(arguments);
      from(self.get()).body = body.release();
      return self;
    });
  }

  static PyObject* invoke(PyObject* self, PyObject* const* arguments, size_t flagged_count,
                          PyObject* keywords) {
    return entry_point([&] {
      return from(self).body->call(arguments, PyVectorcall_NARGS(flagged_count), keywords);
    });
  }

  // Like a tuple, this needs no `tp_clear`: any cycle also runs through something mutable.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(from(self).attributes);
    Py_VISIT(from(self).constructor_arguments);
    return 0;
  }

  static void destroy(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs(self);
    delete from(self).body;
    Py_XDECREF(from(self).attributes);
    Py_XDECREF(from(self).constructor_arguments);
    type->tp_free(self);
    Py_DECREF(type);
  }
};

}  // namespace mfusion
