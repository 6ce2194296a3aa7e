// Ascend C's scalar types, enumerations and parameter structures. Fields are wider than on the
// chip, so that the model sees a value that would be truncated there.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace mfusion::model {
uint16_t half_bits(float value);
uint16_t bfloat16_bits(float value);
float half_value(uint16_t bits);
}  // namespace mfusion::model
#pragma GCC visibility pop

struct half {
  half() = default;
  half(float value) : bits(mfusion::model::half_bits(value)) {}
  operator float() const { return mfusion::model::half_value(bits); }
  uint16_t bits;
};

// The scalar unit has no bf16 arithmetic, so this converts to nothing.
struct bfloat16_t {
  bfloat16_t() = default;
  bfloat16_t(float value) : bits(mfusion::model::bfloat16_bits(value)) {}
  uint16_t bits;
};

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_MTE1, PIPE_M, PIPE_FIX, PIPE_ALL };
enum event_t : int32_t {
  EVENT_ID0,
  EVENT_ID1,
  EVENT_ID2,
  EVENT_ID3,
  EVENT_ID4,
  EVENT_ID5,
  EVENT_ID6,
  EVENT_ID7
};

namespace AscendC {

using TEventID = int8_t;

// The pipe that sets, times PIPE_ALL, plus the pipe that waits.
enum class HardEvent : uint8_t {
  S_V = PIPE_S * PIPE_ALL + PIPE_V,
  S_MTE2 = PIPE_S * PIPE_ALL + PIPE_MTE2,
  S_MTE3 = PIPE_S * PIPE_ALL + PIPE_MTE3,
  V_S = PIPE_V * PIPE_ALL + PIPE_S,
  V_MTE2 = PIPE_V * PIPE_ALL + PIPE_MTE2,
  V_MTE3 = PIPE_V * PIPE_ALL + PIPE_MTE3,
  MTE2_S = PIPE_MTE2 * PIPE_ALL + PIPE_S,
  MTE2_V = PIPE_MTE2 * PIPE_ALL + PIPE_V,
  MTE2_MTE3 = PIPE_MTE2 * PIPE_ALL + PIPE_MTE3,
  MTE3_S = PIPE_MTE3 * PIPE_ALL + PIPE_S,
  MTE3_V = PIPE_MTE3 * PIPE_ALL + PIPE_V,
  MTE3_MTE2 = PIPE_MTE3 * PIPE_ALL + PIPE_MTE2,
  MTE2_MTE1 = PIPE_MTE2 * PIPE_ALL + PIPE_MTE1,
  MTE1_MTE2 = PIPE_MTE1 * PIPE_ALL + PIPE_MTE2,
  MTE1_M = PIPE_MTE1 * PIPE_ALL + PIPE_M,
  M_MTE1 = PIPE_M * PIPE_ALL + PIPE_MTE1,
  M_FIX = PIPE_M * PIPE_ALL + PIPE_FIX,
  FIX_M = PIPE_FIX * PIPE_ALL + PIPE_M,
};

enum class TPosition { VECIN, VECOUT, VECCALC, A1, B1, C1, A2, B2, C2, CO1 };
using QuePosition = TPosition;

enum class RoundMode {
  CAST_NONE,
  CAST_RINT,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_ROUND,
  CAST_TRUNC,
  CAST_ODD
};
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE };
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_ALL, CACHELINE_OUT = 2 };

constexpr int32_t NCHW_CONV_ADDR_LIST_SIZE = 16;

struct BinaryRepeatParams {
  BinaryRepeatParams() = default;
  BinaryRepeatParams(int64_t dstBlk, int64_t src0Blk, int64_t src1Blk, int64_t dstRep,
                     int64_t src0Rep, int64_t src1Rep)
      : dstBlkStride(dstBlk),
        src0BlkStride(src0Blk),
        src1BlkStride(src1Blk),
        dstRepStride(dstRep),
        src0RepStride(src0Rep),
        src1RepStride(src1Rep) {}
  int64_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  int64_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct UnaryRepeatParams {
  UnaryRepeatParams() = default;
  UnaryRepeatParams(int64_t dstBlk, int64_t srcBlk, int64_t dstRep, int64_t srcRep)
      : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}
  int64_t dstBlkStride = 1, srcBlkStride = 1, dstRepStride = 8, srcRepStride = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() = default;
  BrcbRepeatParams(int64_t dstBlk, int64_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}
  int64_t dstBlkStride = 1, dstRepStride = 8;
};

struct TransDataTo5HDParams {
  TransDataTo5HDParams() = default;
  TransDataTo5HDParams(bool dstHigh, bool srcHigh, int64_t repeats, int64_t dstRep, int64_t srcRep)
      : dstHighHalf(dstHigh),
        srcHighHalf(srcHigh),
        repeatTimes(repeats),
        dstRepStride(dstRep),
        srcRepStride(srcRep) {}
  bool dstHighHalf = false, srcHighHalf = false;
  int64_t repeatTimes = 1, dstRepStride = 0, srcRepStride = 0;
};

struct DataCopyExtParams {
  DataCopyExtParams() = default;
  DataCopyExtParams(int64_t count, int64_t length, int64_t srcGap, int64_t dstGap, int64_t reserved)
      : blockCount(count), blockLen(length), srcStride(srcGap), dstStride(dstGap), rsv(reserved) {}
  int64_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool pad, int64_t left, int64_t right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
  bool isPad = false;
  int64_t leftPadding = 0, rightPadding = 0;
  T paddingValue{};
};

inline float ToFloat(const bfloat16_t& value) {
  uint32_t bits = uint32_t{value.bits} << 16;
  float result;
  __builtin_memcpy(&result, &bits, sizeof(result));
  return result;
}
inline bfloat16_t ToBfloat16(const float& value) { return value; }

}  // namespace AscendC
