// The instructions of a program. runtime/launcher.py writes them.
#pragma once

#include "fields.h"
#include "frame.h"

namespace mfusion {

class Step {
 public:
  static std::unique_ptr<Step> parse(Fields fields);

  virtual ~Step() = default;
  virtual void run(Frame& frame) const = 0;
};

}  // namespace mfusion
