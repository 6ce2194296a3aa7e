#include "layout.h"

#include "tensor.h"

namespace mfusion {
namespace {

Ref to_tuple(const std::vector<SizeIndex>& indices, const int64_t* sizes) {
  Ref tuple = Ref::own(PyTuple_New(indices.size()));
  for (size_t i = 0; i < indices.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, from_integer(sizes[indices[i]]).release());
  }
  return tuple;
}

// Whether each axis steps over all the finer ones, so that no two elements share a place.
bool is_nested(const std::vector<SizeIndex>& shape, const std::vector<SizeIndex>& strides,
               const int64_t* sizes) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (sizes[shape[axis]] > 1) axes.emplace_back(sizes[strides[axis]], sizes[shape[axis]]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

}  // namespace

Layout::Layout(Fields fields)
    : label_(fields.text()),
      dtype_(fields.object()),
      dlpack_dtype_(to_dlpack(dtype_)),
      shape_(fields.integers()),
      strides_(fields.integers()),
      on_device_(fields.integer()),
      alignment_(fields.integer()),
      is_foreign_(fields.integer()) {}

void Layout::enforce(Cell& cell, Frame& frame) const {
  PyObject* object = cell.object.get();
  cell.stand_in = {};
  cell.is_only_realigned = false;
  const dlpack::Tensor tensor = describe(object, label_);
  check(object, tensor, frame);
  cell.data = tensor.first_byte();
  if (tensor.is_empty()) return;
  if (!tensor.data && !holds(torch.is_zero_tensor, object)) {
    fail(PyExc_RuntimeError, label_ + " (a " + Py_TYPE(object)->tp_name + ") has no memory");
  }
  if (!tensor.data || !has_strides(tensor, frame.sizes) ||
      (frame.may_hold_negated && holds(torch.is_neg, object)) ||
      (on_device_ && tensor.rank > 0 && !frame.device->has_plain_format(object))) {
    make_stand_in(cell, frame);
  } else if (reinterpret_cast<uintptr_t>(cell.data) & (alignment_ - 1)) {
    realign(cell, frame);
  }
}

void Layout::check(PyObject* object, const dlpack::Tensor& tensor, const Frame& frame) const {
  const int64_t* sizes = frame.sizes;
  const Device* device = device_in(frame);
  if (device ? !device->holds(tensor.device_type, tensor.device_id)
             : tensor.device_type != dlpack::kCpu) {
    const Ref planned = device ? Ref::share(device->name()) : Ref::own(PyUnicode_FromString("cpu"));
    reject("device", attribute(object, "device").get(), planned.get());
  }
  if (!(tensor.dtype == dlpack_dtype_)) reject("dtype", attribute(object, "dtype").get(), dtype_);
  if (!std::equal(shape_.begin(), shape_.end(), tensor.shape, tensor.shape + tensor.rank,
                  [&](SizeIndex planned, int64_t found) { return sizes[planned] == found; })) {
    const Ref shape = Ref::own(PySequence_List(attribute(object, "shape").get()));
    reject("shape", shape.get(), Ref::own(PySequence_List(to_tuple(shape_, sizes).get())).get());
  }
}

bool Layout::has_strides(const dlpack::Tensor& tensor, const int64_t* sizes) const {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != sizes[strides_[axis]]) return false;
  }
  return true;
}

void Layout::make_stand_in(Cell& cell, Frame& frame) const {
  const Ref strides = to_tuple(strides_, frame.sizes);
  Allocation copy =
      allocate(to_tuple(shape_, frame.sizes).get(), strides.get(), dtype_, device_in(frame));
  frame.modes.suspend();
  if (is_nested(shape_, strides_, frame.sizes)) {
    call(torch.copy, copy.tensor, cell.object);
  } else if (!holds(torch.copy_to_overlapping, copy.tensor, cell.object)) {
    reject("strides", call(attribute(cell.object.get(), "stride").get()).get(), strides.get());
  }
  cell.stand_in = std::move(copy.tensor);
  cell.data = copy.data;
}

void Layout::realign(Cell& cell, Frame& frame) const {
  cell.is_only_realigned = is_foreign_;
  if (is_nested(shape_, strides_, frame.sizes)) return make_stand_in(cell, frame);

  // PyTorch refuses to write to elements that share a place, so the whole span is copied flat.
  long long span = 1;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    span += (frame.sizes[shape_[axis]] - 1) * frame.sizes[strides_[axis]];
  }
  const Ref shape = Ref::own(Py_BuildValue("(L)", span));
  const Ref strides = Ref::own(Py_BuildValue("(i)", 1));
  const Ref no_offset = from_integer(0);
  const Allocation copy = allocate(shape.get(), strides.get(), dtype_, device_in(frame));
  frame.modes.suspend();
  call(torch.copy, copy.tensor,
       call(torch.reinterpret_tensor, cell.object, shape, strides, no_offset));
  cell.stand_in = call(torch.reinterpret_tensor, copy.tensor, to_tuple(shape_, frame.sizes),
                       to_tuple(strides_, frame.sizes), no_offset);
  cell.data = copy.data;
}

void Layout::reject(const char* property, PyObject* found, PyObject* planned) const {
  fail(PyExc_RuntimeError, label_ + " has " + property + " " + to_text(found) +
                               ", but the graph was compiled for " + to_text(planned));
}

}  // namespace mfusion
