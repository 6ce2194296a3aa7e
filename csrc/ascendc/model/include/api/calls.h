// What the model's library exports to kernels. A call that breaks a rule does not return.
#pragma once

#include "types.h"

#pragma GCC visibility push(default)
namespace mfusion::model {

enum class Type : uint8_t {
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kHalf,
  kBfloat16,
  kInt32,
  kUint32,
  kFloat,
  kInt64,
  kUint64
};

constexpr Type type_of(bool*) { return Type::kBool; }
constexpr Type type_of(int8_t*) { return Type::kInt8; }
constexpr Type type_of(uint8_t*) { return Type::kUint8; }
constexpr Type type_of(int16_t*) { return Type::kInt16; }
constexpr Type type_of(uint16_t*) { return Type::kUint16; }
constexpr Type type_of(half*) { return Type::kHalf; }
constexpr Type type_of(bfloat16_t*) { return Type::kBfloat16; }
constexpr Type type_of(int32_t*) { return Type::kInt32; }
constexpr Type type_of(uint32_t*) { return Type::kUint32; }
constexpr Type type_of(float*) { return Type::kFloat; }
constexpr Type type_of(int64_t*) { return Type::kInt64; }
constexpr Type type_of(uint64_t*) { return Type::kUint64; }

template <class T>
constexpr Type kTypeOf = type_of(static_cast<T*>(nullptr));

// A place on chip.
struct Local {
  Type type;
  int32_t buffer;
  int64_t lease;  // tells this use of the buffer from all others; 0 if there is no buffer
  int64_t address;
};

// A place in GM. `base` tells which tensor it belongs to.
struct Global {
  Type type;
  const void* base;
  int64_t offset;  // in bytes
  int64_t size;    // in bytes from `base`, or -1 if the kernel states none
};

// A TQue or a TBuf.
struct Queue {
  int64_t pipe;  // 0 before InitBuffer
  int32_t index;
};

enum class Op : uint8_t {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kAnd,
  kOr,
  kAdds,
  kMuls,
  kMaxs,
  kMins,
  kShiftLeft,
  kShiftRight,
  kAbs,
  kExp,
  kLn,
  kSqrt,
  kRsqrt,
  kReciprocal,
  kRelu,
  kNot,
  kDuplicate
};
enum class Combine : uint8_t { kNone, kSum, kMax, kMin };

// By its mark: __vector__, __cube__, __mix__(0, 1) or __mix__(1, 2).
enum class KernelType : uint8_t { kVector, kCube, kVectorsTogether, kMixed };

void launch(void (*body)(void*), void* closure, int64_t blocks, KernelType type);
[[noreturn]] void fail(int32_t failure);
[[noreturn]] void trap();
int64_t block_index();
int64_t block_count();
bool is_cube();
void sync_all(bool vectors_only);
void set_cross_flag(pipe_t pipe, int64_t id);
void wait_cross_flag(int64_t id);

void open_pipe(void* pipe);
void close_pipe(void* pipe);
void* current_pipe();
Queue init_buffers(AscendC::TPosition position, int64_t depth, int64_t count, int64_t bytes);
Local get_buffer(const Queue& queue, Type type);
Local alloc_tensor(const Queue& queue, Type type);
void enqueue(const Queue& queue, const Local& tensor);
Local dequeue(const Queue& queue, Type type);
void free_tensor(const Queue& queue, const Local& tensor);

int8_t fetch_event(AscendC::HardEvent event);
int8_t alloc_event(AscendC::HardEvent event);
void release_event(AscendC::HardEvent event, int64_t id);
void set_flag(AscendC::HardEvent event, int64_t id);
void wait_flag(AscendC::HardEvent event, int64_t id);
void barrier(pipe_t pipe);
void set_atomic(Combine combine, Type type);
void set_counter_mode(bool on);

void get_value(const Local& tensor, int64_t index, void* value);
void set_value(const Local& tensor, int64_t index, const void* value);
void get_value(const Global& tensor, int64_t index, void* value);
void set_value(const Global& tensor, int64_t index, const void* value);
void clean_cache(const Global& tensor, AscendC::CacheLine lines);

void copy(const Local& dst, const Global& src, int64_t count);
void copy(const Global& dst, const Local& src, int64_t count);
void copy(const Local& dst, const Local& src, int64_t count);
// `value` is null if the padding is left undefined.
void copy_padded(const Local& dst, const Global& src, const AscendC::DataCopyExtParams& rows,
                 int64_t left, int64_t right, const void* value);
void copy_padded(const Global& dst, const Local& src, const AscendC::DataCopyExtParams& rows);

// An operand that the op lacks is null.
void lanewise(Op op, const Local& dst, const Local* a, const Local* b, const void* scalar,
              int64_t count);
void lanewise(Op op, const Local& dst, const Local* a, const Local* b, const void* scalar,
              int64_t mask, int64_t repeats, const AscendC::BinaryRepeatParams& strides);
void compare(const Local& dst, const Local& a, const Local* b, const void* scalar,
             AscendC::CMPMODE mode, int64_t count);
void select(const Local& dst, const Local& mask, const Local& a, const Local* b, const void* scalar,
            AscendC::SELMODE mode, int64_t count);
void cast(const Local& dst, const Local& src, AscendC::RoundMode mode, int64_t count);

void reduce_repeats(Combine combine, const Local& dst, const Local& src, int64_t mask,
                    int64_t repeats, int64_t dst_stride, int64_t block_stride,
                    int64_t repeat_stride, AscendC::ReduceOrder order);
void reduce_sum(const Local& dst, const Local& src, const Local& scratch, int64_t count);

void create_index(const Local& dst, const void* first, int64_t count);
void broadcast_blocks(const Local& dst, const Local& src, int64_t repeats,
                      const AscendC::BrcbRepeatParams& strides);
void gather(const Local& dst, const Local& src, const Local& offsets, int64_t base, int64_t count);
Local local_at(uint64_t address, Type type);
void transpose_blocks(const Local* dst, const Local* src,
                      const AscendC::TransDataTo5HDParams& params);

}  // namespace mfusion::model
#pragma GCC visibility pop

namespace AscendC {
namespace model = ::mfusion::model;
}
