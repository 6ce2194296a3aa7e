// Launches through a Triton backend's own native launcher, which is called as
// `launcher(blocks, 1, 1, stream, *constants, *arguments)`.
#include "device_kernel.h"

namespace mfusion {
namespace {

class DelegatedKernel final : public DeviceKernel {
 public:
  explicit DelegatedKernel(Fields fields) : DeviceKernel(fields), launcher_(fields.object()) {
    for (Fields items = fields.tuple(); !items.done();) constants_.push_back(items.object());
  }

 private:
  void launch(const Operands& operands, uint32_t blocks, void* stream) const override {
    const Ref all = Ref::own(PyTuple_New(4 + constants_.size() + arguments_.count()));
    Py_ssize_t filled = 0;
    const auto append = [&](Ref item) { PyTuple_SET_ITEM(all.get(), filled++, item.release()); };
    for (const uint32_t extent : {blocks, 1u, 1u}) append(from_integer(extent));
    append(Ref::own(PyLong_FromVoidPtr(stream)));
    for (PyObject* constant : constants_) append(Ref::share(constant));
    for (size_t i = 0; i < arguments_.count(); ++i) append(arguments_.box(i, operands));

    PyObject* result = PyObject_Call(launcher_, all.get(), nullptr);
    if (!result && PyErr_ExceptionMatches(PyExc_Exception)) raise(take_error_message());
    Ref::own(result);
  }

  static std::string take_error_message() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return to_text(Ref::own(value).get());
  }

  PyObject* launcher_;
  std::vector<PyObject*> constants_;
};

}  // namespace

std::unique_ptr<DeviceKernel> make_delegated_kernel(Fields fields) {
  return std::make_unique<DelegatedKernel>(fields);
}

}  // namespace mfusion
