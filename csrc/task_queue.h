// Keeps launches on an NPU in order with the eager ops that wait in torch_npu's task queue.
#pragma once

#include <functional>

#include "failures.h"

namespace mfusion {

class TaskQueue {
 public:
  explicit TaskQueue(Fields& fields) : enqueue_(fields.address<Enqueue>()) {}

  // `task` returns an ACL status. It may run on another thread after the program is gone, so it
  // must own all that it reads. Tensors need no owner: PyTorch's allocator hands a freed block only
  // to later work on the same stream, and empties the queue before it returns memory to the device.
  void submit(const std::string& kernel, std::function<int()> task) const {
    if (!enqueue_) {  // with no way into the queue, asking for the stream has emptied it
      if (const int status = task()) fail_to_launch(kernel, "ACL error " + std::to_string(status));
      return;
    }
    try {
      enqueue_(kernel, task, false);         // which moves from `task`, despite the const
    } catch (const std::exception& error) {  // perhaps that of an earlier task, which it names
      fail_to_launch(kernel, error.what());
    }
  }

 private:
  using Enqueue = void(const std::string& name, const std::function<int()>& task, bool waits);

  Enqueue* enqueue_;  // may be null
};

}  // namespace mfusion
