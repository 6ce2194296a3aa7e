// A template for a Python object: an argument, the call that takes it, or a program's outputs.
#pragma once

#include "fields.h"
#include "frame.h"

namespace mfusion {

class Expression {
 public:
  explicit Expression(Fields fields);

  Ref evaluate(Frame& frame) const;

 private:
  enum class Kind {
    kConstant,       // `object_`
    kSize,           // size `index_`
    kObject,         // what cell `index_` was given
    kPlannedTensor,  // the same in the planned layout
    kArena,          // the arena, with dtype `object_`
    kTuple,          // of `items_`
    kList,           // of `items_`
    kApply,          // `object_(*items_)`, the last of them named by `keywords_`
    kView,           // of `items_` (base, shape, strides), at offset `index_`
  };

  Ref apply(Frame& frame) const;
  Ref view(Frame& frame) const;

  Kind kind_;
  PyObject* object_ = nullptr;
  PyObject* keywords_ = nullptr;
  int64_t index_ = 0;
  std::vector<Expression> items_;
};

}  // namespace mfusion
