#include "steps.h"

#include "ascendc_kernel.h"
#include "cpu_kernel.h"
#include "device_kernel.h"
#include "expression.h"
#include "layout.h"
#include "pages.h"
#include "profiling.h"
#include "tensor.h"

namespace mfusion {
namespace {

void check_for_interrupt() {
  if (PyErr_CheckSignals() != 0) throw PythonError{};
}

// Fills a cell with a fresh tensor.
struct Allocate final : Step {
  explicit Allocate(Fields fields)
      : cell(fields.integer()),
        shape(fields.tuple()),
        strides(fields.tuple()),
        dtype(fields.object()),
        bytes(fields.integer()),
        on_device(fields.integer()) {}

  void run(Frame& frame) const override {
    auto [tensor, data] = allocate(shape.evaluate(frame).get(), strides.evaluate(frame).get(),
                                   dtype, on_device ? frame.device : nullptr);
    if (!on_device) prepare_for_writing(data, frame.sizes[bytes]);
    frame.cells[cell] = {std::move(tensor), {}, data};
  }

  CellIndex cell;
  Expression shape, strides;
  PyObject* dtype;
  SizeIndex bytes;
  bool on_device;
};

// Finds the memory of a tensor that came from elsewhere.
struct Check final : Step {
  explicit Check(Fields fields) : cell(fields.integer()), layout(fields.tuple()) {}

  void run(Frame& frame) const override { layout.enforce(frame.cells[cell], frame); }

  CellIndex cell;
  Layout layout;
};

struct Address {
  explicit Address(Fields fields) : cell(fields.integer()), byte_offset(fields.integer()) {}

  void* in(const Frame& frame) const {
    return (cell == kArena ? frame.arena->data() : frame.cells[cell].data) +
           frame.sizes[byte_offset];
  }

  static constexpr CellIndex kArena = -1;
  CellIndex cell;
  SizeIndex byte_offset;
};

// Looks ahead: the record of a kernel starts with its name.
PyObject* name_of_next_kernel(Fields fields) { return fields.tuple().object(); }

struct Launch final : Step {
  explicit Launch(Fields fields)
      : name(name_of_next_kernel(fields)),
        kernel(fields.tuple()),
        addresses(fields.records<Address>()) {}

  void run(Frame& frame) const override {
    const ProfiledScope event(name);
    SmallArray<void*, 64> buffers(addresses.size());
    for (size_t i = 0; i < addresses.size(); ++i) buffers[i] = addresses[i].in(frame);
    kernel.run(buffers.data(), frame.sizes);
    check_for_interrupt();
  }

  PyObject* name;
  CpuKernel kernel;
  std::vector<Address> addresses;
};

struct LaunchOnDevice final : Step {
  struct Phase {
    explicit Phase(Fields fields) : kernel(DeviceKernel::parse(fields)) {
      fields.object();  // its route
      name = fields.object();
    }

    std::unique_ptr<DeviceKernel> kernel;
    PyObject* name;
  };

  explicit LaunchOnDevice(Fields fields)
      : phases(fields.records<Phase>()), addresses(fields.records<Address>()) {}

  void run(Frame& frame) const override {
    SmallArray<void*, 64> buffers(addresses.size());
    for (size_t i = 0; i < addresses.size(); ++i) buffers[i] = addresses[i].in(frame);
    for (const Phase& phase : phases) {
      const ProfiledScope event(phase.name);
      phase.kernel->run({buffers.data(), frame.sizes}, *frame.device);
    }
  }

  std::vector<Phase> phases;
  std::vector<Address> addresses;
};

struct LaunchAscendC final : Step {
  explicit LaunchAscendC(Fields fields)
      : name(name_of_next_kernel(fields)),
        kernel(fields.tuple()),
        addresses(fields.records<Address>()) {}

  void run(Frame& frame) const override {
    const ProfiledScope event(name);
    std::vector<void*> buffers(addresses.size());  // a queued launch keeps them
    for (size_t i = 0; i < addresses.size(); ++i) buffers[i] = addresses[i].in(frame);
    kernel.run(std::move(buffers), frame);
    check_for_interrupt();
  }

  PyObject* name;
  AscendCKernel kernel;
  std::vector<Address> addresses;
};

// Passes an update on to a tensor, if the kernel wrote to its stand-in.
struct WriteBack final : Step {
  explicit WriteBack(Fields fields) : cell(fields.integer()) {}

  void run(Frame& frame) const override {
    const Cell& updated = frame.cells[cell];
    if (updated.stand_in) call(torch.copy, updated.object, updated.stand_in);
  }

  CellIndex cell;
};

struct Call final : Step {
  explicit Call(Fields fields)
      : label(fields.text()),
        expression(fields.tuple()),
        results(fields.integers()),
        unpack(fields.integer()) {}

  void run(Frame& frame) const override {
    frame.modes.suspend();
    Ref value = expression.evaluate(frame);
    if (unpack) {
      store_items(value.get(), frame);
    } else if (!results.empty()) {
      frame.cells[results.front()].object = std::move(value);
    }
    check_for_interrupt();
  }

  void store_items(PyObject* sequence, Frame& frame) const {
    const Ref items = Ref::own(PySequence_Tuple(sequence));
    const size_t count = PyTuple_GET_SIZE(items.get());
    if (count != results.size()) {
      fail(PyExc_RuntimeError, label + " returned " + std::to_string(count) +
                                   " values, but the graph was compiled for " +
                                   std::to_string(results.size()));
    }
    for (size_t i = 0; i < count; ++i) {
      frame.cells[results[i]].object = Ref::share(PyTuple_GET_ITEM(items.get(), i));
    }
  }

  std::string label;
  Expression expression;
  std::vector<CellIndex> results;
  bool unpack;
};

// Replaces a cell's object, and keeps its address.
struct Assign final : Step {
  explicit Assign(Fields fields) : cell(fields.integer()), expression(fields.tuple()) {}

  void run(Frame& frame) const override {
    frame.cells[cell].object = expression.evaluate(frame);
    frame.cells[cell].stand_in = {};
  }

  CellIndex cell;
  Expression expression;
};

struct Release final : Step {
  explicit Release(Fields fields) : cells(fields.integers()) {}

  void run(Frame& frame) const override {
    for (const CellIndex cell : cells) frame.cells[cell] = {};
  }

  std::vector<CellIndex> cells;
};

// Returns the pages of the arena to the system, except those of the blocks in use. Those above
// this program's `top` were touched by other programs.
struct TrimArena final : Step {
  struct Block {
    explicit Block(Fields fields) : begin(fields.integer()), end(fields.integer()) {}

    SizeIndex begin, end;
  };

  explicit TrimArena(Fields fields)
      : blocks(fields.records<Block>()), top(fields.integer()), least_gain(fields.integer()) {}

  void run(Frame& frame) const override {
    const int64_t end = std::max(frame.sizes[top], frame.arena->capacity());
    int64_t unused = end;
    for (const Block& block : blocks) unused -= frame.sizes[block.end] - frame.sizes[block.begin];
    if (unused < least_gain) return;
    int64_t gap = 0;
    for (const Block& block : blocks) {
      discard_pages(frame.arena->data() + gap, frame.sizes[block.begin] - gap);
      gap = frame.sizes[block.end];
    }
    discard_pages(frame.arena->data() + gap, end - gap);
  }

  std::vector<Block> blocks;  // from the lowest to the highest
  SizeIndex top;
  int64_t least_gain;
};

// Comes before the outputs: PyTorch restricts updates to a view made while autograd was off.
struct RestoreModes final : Step {
  void run(Frame& frame) const override { frame.modes.restore(); }
};

}  // namespace

std::unique_ptr<Step> Step::parse(Fields fields) {
  const std::string name = fields.text();
  if (name == "allocate") return std::make_unique<Allocate>(fields);
  if (name == "check") return std::make_unique<Check>(fields);
  if (name == "launch") return std::make_unique<Launch>(fields);
  if (name == "launch_on_device") return std::make_unique<LaunchOnDevice>(fields);
  if (name == "launch_ascendc") return std::make_unique<LaunchAscendC>(fields);
  if (name == "write_back") return std::make_unique<WriteBack>(fields);
  if (name == "call") return std::make_unique<Call>(fields);
  if (name == "assign") return std::make_unique<Assign>(fields);
  if (name == "release") return std::make_unique<Release>(fields);
  if (name == "trim_arena") return std::make_unique<TrimArena>(fields);
  if (name == "restore_modes") return std::make_unique<RestoreModes>();
  fail(PyExc_TypeError, "malformed program: unknown " + name);
}

}  // namespace mfusion
