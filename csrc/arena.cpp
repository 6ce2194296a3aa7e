#include "arena.h"

#include <algorithm>
#include <set>

#include "pages.h"
#include "tensor.h"

namespace mfusion {
namespace {

// Never destroyed: tensors cannot be freed once the interpreter has ended.
auto& idle_arenas = *new std::vector<std::unique_ptr<Arena>>;
auto& demands = *new std::multiset<int64_t>;
int64_t dropped_models = 0;

bool is_needed(const Arena& arena) {
  return !demands.empty() && arena.capacity() <= *demands.rbegin();
}

// Freeing a tensor can release the GIL, so an arena leaves the pool before it is destroyed.
template <typename Predicate>
std::unique_ptr<Arena> take_idle_arena(Predicate accepts) {
  for (size_t position = idle_arenas.size(); position-- > 0;) {
    if (!accepts(*idle_arenas[position])) continue;
    std::unique_ptr<Arena> arena = std::move(idle_arenas[position]);
    idle_arenas.erase(idle_arenas.begin() + position);
    return arena;
  }
  return nullptr;
}

// Rounds up by at most a quarter, so that a growing sequence seldom needs a new arena. The pages
// in excess are never touched.
int64_t capacity_for(int64_t bytes) {
  int64_t step = 4096;
  while (step <= bytes / 8) step *= 2;
  return bytes > INT64_MAX - step ? bytes : (bytes + step - 1) / step * step;
}

PyObject* empty_pool(PyObject*, PyObject*) {
  ++dropped_models;
  while (take_idle_arena([](const Arena&) { return true; })) {
  }
  Py_RETURN_NONE;
}

PyMethodDef empty_pool_definition = {"empty_pool", empty_pool, METH_O, nullptr};

}  // namespace

Arena::Arena(int64_t capacity) : capacity_(capacity) {
  const Ref shape = Ref::own(Py_BuildValue("(L)", static_cast<long long>(capacity)));
  const Ref strides = Ref::own(Py_BuildValue("(i)", 1));
  Allocation allocation = allocate(shape.get(), strides.get(), torch.uint8);
  bytes_ = std::move(allocation.tensor);
  data_ = allocation.data;
  prefer_huge_pages(data_, capacity);
}

PyObject* Arena::as_tensor(PyObject* dtype) {
  for (const auto& [known_dtype, tensor] : tensors_by_dtype_) {
    if (known_dtype == dtype) return tensor.get();
  }
  return tensors_by_dtype_.emplace_back(dtype, call(torch.view, bytes_, dtype)).second.get();
}

ArenaDemand::~ArenaDemand() {
  if (capacity_ == 0) return;
  demands.erase(demands.find(capacity_));
  while (take_idle_arena([](const Arena& arena) { return !is_needed(arena); })) {
  }
}

void ArenaDemand::raise_to(int64_t capacity) {
  if (capacity <= capacity_) return;
  demands.insert(capacity);
  if (capacity_ != 0) demands.erase(demands.find(capacity_));
  capacity_ = capacity;
}

void ModelWatch::follow(PyObject* const* inputs, size_t count) {
  if (drops_seen_ == dropped_models) return;
  drops_seen_ = dropped_models;
  const auto parameter = std::find_if(inputs, inputs + count, [](PyObject* input) {
    dlpack::Tensor description;
    return Py_IS_TYPE(input, torch.parameter_type) && try_describe(input, description);
  });
  if (parameter == inputs + count) return;
  // `torch.utils.swap_tensors` refuses a tensor that has a weak reference of its own.
  const Ref storage = call(torch.untyped_storage, *parameter);
  const Ref callback = Ref::own(PyCFunction_New(&empty_pool_definition, nullptr));
  reference_ = Ref::own(PyWeakref_NewRef(storage.get(), callback.get()));
}

void ArenaLease::acquire(int64_t bytes, ArenaDemand& demand) {
  const int64_t capacity = capacity_for(std::max<int64_t>(bytes, 1));
  arena_ = take_idle_arena([&](const Arena& arena) { return arena.capacity() >= capacity; });
  if (!arena_) {
    take_idle_arena([](const Arena&) { return true; });  // The new arena replaces a smaller one.
    arena_ = std::make_unique<Arena>(capacity);
  }
  demand.raise_to(capacity);
}

ArenaLease::~ArenaLease() {
  if (!arena_ || !is_needed(*arena_)) return;
  try {
    idle_arenas.push_back(std::move(arena_));
  } catch (const std::bad_alloc&) {
    // The arena is freed instead.
  }
}

int64_t idle_arena_bytes() {
  int64_t bytes = 0;
  for (const auto& arena : idle_arenas) bytes += arena->capacity();
  return bytes;
}

}  // namespace mfusion
