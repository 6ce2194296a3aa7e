// The module `mfusion_backend._launcher`. Its interface is in _launcher.pyi.
#include "callable.h"
#include "cpu_kernel.h"
#include "dispatcher.h"
#include "overlap.h"
#include "program.h"
#include "torch_api.h"

namespace mfusion {
namespace {

struct Runner {
  explicit Runner(Fields fields) : program(fields.tuple()) {}

  Ref call(PyObject* const* inputs, size_t count, PyObject* keywords) {
    if (keywords && PyTuple_GET_SIZE(keywords) != 0) {
      fail(PyExc_TypeError, "a compiled graph takes no keyword arguments");
    }
    return program.run(inputs, count);
  }

  Program program;
};

PyObject* run_boxed(PyObject* self, PyObject* inputs) {
  return entry_point([&] {
    if (!PyList_Check(inputs)) fail(PyExc_TypeError, "boxed() takes a list of inputs");
    Program& program = Callable<Runner>::from(self).body->program;
    return program.run(PySequence_Fast_ITEMS(inputs), PyList_GET_SIZE(inputs), inputs);
  });
}

struct CallGuard {
  explicit CallGuard(Fields fields)
      : compiled(fields.object()),
        eager(fields.object()),
        forward_ad_state(fields.object()),
        dual_level_key(fields.object()),
        mutated(fields.integers()),
        is_exempt(fields.object()) {
    if (is_exempt == Py_None) is_exempt = nullptr;
  }

  Ref call(PyObject* const* arguments, size_t count, PyObject* keywords) {
    const Ref dual_level = Ref::own(PyObject_GetItem(forward_ad_state, dual_level_key));
    const bool needs_eager =
        to_integer(dual_level.get()) >= 0 || overlaps(arguments, count, mutated, is_exempt);
    return Ref::own(
        PyObject_Vectorcall(needs_eager ? eager : compiled, arguments, count, keywords));
  }

  PyObject* compiled;
  PyObject* eager;
  PyObject* forward_ad_state;
  PyObject* dual_level_key;
  std::vector<int64_t> mutated;
  PyObject* is_exempt;
};

PyObject* find_overlap(PyObject*, PyObject* parameters) {
  return entry_point([&] {
    Fields fields(parameters);
    const Ref arguments = Ref::own(PySequence_Tuple(fields.object()));
    const bool found = overlaps(PySequence_Fast_ITEMS(arguments.get()),
                                PyTuple_GET_SIZE(arguments.get()), fields.integers());
    return Ref::share(found ? Py_True : Py_False);
  });
}

PyObject* count_arena_bytes(PyObject*, PyObject*) {
  return PyLong_FromLongLong(idle_arena_bytes());
}

PyMethodDef runner_methods[] = {{"boxed", run_boxed, METH_O, nullptr}, {}};
PyMethodDef no_methods[] = {{}};
PyMethodDef functions[] = {{"overlaps", find_overlap, METH_VARARGS, nullptr},
                           {"idle_arena_bytes", count_arena_bytes, METH_NOARGS, nullptr},
                           {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "mfusion_backend._launcher", nullptr, -1, functions, {}, {}, {}, {}};

void add_type(const Ref& module, const Ref& type) {
  if (PyModule_AddType(module.get(), reinterpret_cast<PyTypeObject*>(type.get())) != 0) {
    throw PythonError{};
  }
}

Ref create_module() {
  load_torch_api();
  watch_for_forks();
  Ref module = Ref::own(PyModule_Create(&definition));
  add_type(module, Callable<Runner>::make_type("mfusion_backend._launcher.Runner", runner_methods));
  add_type(module,
           Callable<CallGuard>::make_type("mfusion_backend._launcher.CallGuard", no_methods));
  add_type(module,
           Callable<Dispatcher>::make_type("mfusion_backend._launcher.Dispatcher", no_methods));
  return module;
}

}  // namespace
}  // namespace mfusion

PyMODINIT_FUNC PyInit__launcher() { return mfusion::entry_point(mfusion::create_module); }
