// The memory of intermediates. All programs share one pool, with an arena for each call that is
// under way at the same time. The GIL guards the pool.
#pragma once

#include "cpython.h"

#include <memory>
#include <vector>

namespace mfusion {

class Arena {
 public:
  explicit Arena(int64_t capacity);

  char* data() const { return data_; }
  int64_t capacity() const { return capacity_; }

  // The whole arena as a flat tensor, from which the operands of library calls are cut.
  PyObject* as_tensor(PyObject* dtype);

 private:
  int64_t capacity_;
  Ref bytes_;
  char* data_;
  std::vector<std::pair<PyObject*, Ref>> tensors_by_dtype_;
};

// The largest arena that one program has needed. The pool keeps none that no program needs.
class ArenaDemand {
 public:
  ArenaDemand() = default;
  ArenaDemand(const ArenaDemand&) = delete;
  ~ArenaDemand();

  void raise_to(int64_t capacity);

 private:
  int64_t capacity_ = 0;
};

// Dynamo keeps a program for as long as its model's class exists. So the pool is also emptied when
// the memory of a parameter is freed, and programs that are still in use then fill it again.
class ModelWatch {
 public:
  void follow(PyObject* const* inputs, size_t count);

 private:
  Ref reference_;
  int64_t drops_seen_ = -1;
};

// One call's exclusive use of an arena.
class ArenaLease {
 public:
  ~ArenaLease();

  void acquire(int64_t bytes, ArenaDemand& demand);
  Arena* operator->() const { return arena_.get(); }

 private:
  std::unique_ptr<Arena> arena_;
};

int64_t idle_arena_bytes();

}  // namespace mfusion
