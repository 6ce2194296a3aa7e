#include "expression.h"

#include "tensor.h"

namespace mfusion {

Expression::Expression(Fields fields)
    : kind_(fields.choice<Kind>({"constant", "size", "object", "planned_tensor", "arena", "tuple",
                                 "list", "apply", "view"})) {
  switch (kind_) {
    case Kind::kConstant:
    case Kind::kArena:
      object_ = fields.object();
      break;
    case Kind::kSize:
    case Kind::kObject:
    case Kind::kPlannedTensor:
      index_ = fields.integer();
      break;
    case Kind::kTuple:
    case Kind::kList:
      items_ = fields.records<Expression>();
      break;
    case Kind::kApply:
      object_ = fields.object();
      items_ = fields.records<Expression>();
      if (PyObject* names = fields.object(); PyTuple_Size(names) > 0) keywords_ = names;
      break;
    case Kind::kView:
      items_ = fields.records<Expression>();
      index_ = fields.integer();
      break;
  }
}

Ref Expression::evaluate(Frame& frame) const {
  switch (kind_) {
    case Kind::kConstant:
      return Ref::share(object_);
    case Kind::kSize:
      return from_integer(frame.sizes[index_]);
    case Kind::kObject:
      return Ref::share(frame.cells[index_].object.get());
    case Kind::kPlannedTensor:
      return Ref::share(frame.cells[index_].planned_tensor());
    case Kind::kArena:
      return Ref::share(frame.arena->as_tensor(object_));
    case Kind::kTuple: {
      Ref tuple = Ref::own(PyTuple_New(items_.size()));
      for (size_t i = 0; i < items_.size(); ++i) {
        PyTuple_SET_ITEM(tuple.get(), i, items_[i].evaluate(frame).release());
      }
      return tuple;
    }
    case Kind::kList: {
      Ref list = Ref::own(PyList_New(items_.size()));
      for (size_t i = 0; i < items_.size(); ++i) {
        PyList_SET_ITEM(list.get(), i, items_[i].evaluate(frame).release());
      }
      return list;
    }
    case Kind::kApply:
      return apply(frame);
    case Kind::kView:
      return view(frame);
  }
  __builtin_unreachable();
}

Ref Expression::apply(Frame& frame) const {
  const size_t count = items_.size();
  SmallArray<Ref, 16> arguments(count);
  SmallArray<PyObject*, 16> stack(count);
  for (size_t i = 0; i < count; ++i) {
    arguments[i] = items_[i].evaluate(frame);
    stack[i] = arguments[i].get();
  }
  const size_t positional = count - (keywords_ ? PyTuple_GET_SIZE(keywords_) : 0);
  return Ref::own(PyObject_Vectorcall(object_, stack.data(), positional, keywords_));
}

Ref Expression::view(Frame& frame) const {
  Ref base = items_[0].evaluate(frame);
  // With autograd on, a plan is run only for results that need no gradient.
  if (attribute(base.get(), "requires_grad").get() == Py_True && frame.modes.caller_has_grad()) {
    base = call(torch.detach, base);
  }
  return make_view(base.get(), items_[1].evaluate(frame).get(), items_[2].evaluate(frame).get(),
                   frame.sizes[index_]);
}

}  // namespace mfusion
