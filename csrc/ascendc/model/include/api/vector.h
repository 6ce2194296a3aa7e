// Vector instructions.
#pragma once

#include "tensors.h"

namespace AscendC {

inline void SetMaskCount() { model::set_counter_mode(true); }
inline void SetMaskNorm() { model::set_counter_mode(false); }

#define MFUSION_BINARY(Name)                                                                   \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,       \
            int64_t count) {                                                                   \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, &b.place, nullptr, count);        \
  }                                                                                            \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,       \
            int64_t mask, int64_t repeats, const BinaryRepeatParams& strides) {                \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, &b.place, nullptr, mask, repeats, \
                    strides);                                                                  \
  }

#define MFUSION_WITH_SCALAR(Name)                                                                 \
  template <class T>                                                                              \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& scalar, int64_t count) { \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, nullptr, &scalar, count);            \
  }                                                                                               \
  template <class T>                                                                              \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& scalar, int64_t mask,    \
            int64_t repeats, const UnaryRepeatParams& s) {                                        \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, nullptr, &scalar, mask, repeats,     \
                    {s.dstBlkStride, s.srcBlkStride, 1, s.dstRepStride, s.srcRepStride, 0});      \
  }

#define MFUSION_UNARY(Name)                                                                    \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, int64_t count) {               \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, nullptr, nullptr, count);         \
  }                                                                                            \
  template <class T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, int64_t mask, int64_t repeats, \
            const UnaryRepeatParams& s) {                                                      \
    model::lanewise(model::Op::k##Name, dst.place, &a.place, nullptr, nullptr, mask, repeats,  \
                    {s.dstBlkStride, s.srcBlkStride, 1, s.dstRepStride, s.srcRepStride, 0});   \
  }

MFUSION_BINARY(Add)
MFUSION_BINARY(Sub)
MFUSION_BINARY(Mul)
MFUSION_BINARY(Div)
MFUSION_BINARY(Max)
MFUSION_BINARY(Min)
MFUSION_BINARY(And)
MFUSION_BINARY(Or)
MFUSION_WITH_SCALAR(Adds)
MFUSION_WITH_SCALAR(Muls)
MFUSION_WITH_SCALAR(Maxs)
MFUSION_WITH_SCALAR(Mins)
MFUSION_WITH_SCALAR(ShiftLeft)
MFUSION_WITH_SCALAR(ShiftRight)
MFUSION_UNARY(Abs)
MFUSION_UNARY(Exp)
MFUSION_UNARY(Ln)
MFUSION_UNARY(Sqrt)
MFUSION_UNARY(Rsqrt)
MFUSION_UNARY(Reciprocal)
MFUSION_UNARY(Relu)
MFUSION_UNARY(Not)

#undef MFUSION_BINARY
#undef MFUSION_WITH_SCALAR
#undef MFUSION_UNARY

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, int64_t count) {
  model::lanewise(model::Op::kDuplicate, dst.place, nullptr, nullptr, &scalar, count);
}
template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, int64_t mask, int64_t repeats,
               int64_t blockStride, int64_t repeatStride) {
  model::lanewise(model::Op::kDuplicate, dst.place, nullptr, nullptr, &scalar, mask, repeats,
                  {blockStride, 1, 1, repeatStride, 0, 0});
}

template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, int64_t count) {
  model::cast(dst.place, src.place, mode, count);
}

template <class T, class U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE mode, int64_t count) {
  model::compare(dst.place, a.place, &b.place, nullptr, mode, count);
}
template <class T, class U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& a, T scalar, CMPMODE mode,
                   int64_t count) {
  model::compare(dst.place, a.place, nullptr, &scalar, mode, count);
}

template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE mode, int64_t count) {
  model::select(dst.place, mask.place, a.place, &b.place, nullptr, mode, count);
}
template <class T, class U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& a,
            T scalar, SELMODE mode, int64_t count) {
  model::select(dst.place, mask.place, a.place, nullptr, &scalar, mode, count);
}

template <class T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t mask,
                    int64_t repeats, int64_t dstRepStride, int64_t srcBlkStride,
                    int64_t srcRepStride) {
  model::reduce_repeats(model::Combine::kSum, dst.place, src.place, mask, repeats, dstRepStride,
                        srcBlkStride, srcRepStride, ReduceOrder::ORDER_ONLY_VALUE);
}
template <class T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t mask,
                    int64_t repeats, int64_t dstRepStride, int64_t srcBlkStride,
                    int64_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  model::reduce_repeats(model::Combine::kMax, dst.place, src.place, mask, repeats, dstRepStride,
                        srcBlkStride, srcRepStride, order);
}
template <class T>
void WholeReduceMin(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t mask,
                    int64_t repeats, int64_t dstRepStride, int64_t srcBlkStride,
                    int64_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  model::reduce_repeats(model::Combine::kMin, dst.place, src.place, mask, repeats, dstRepStride,
                        srcBlkStride, srcRepStride, order);
}
template <class T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
               int64_t count) {
  model::reduce_sum(dst.place, src.place, scratch.place, count);
}

template <class T>
void CreateVecIndex(LocalTensor<T> dst, const T& first, int64_t count) {
  model::create_index(dst.place, &first, count);
}

template <class T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats,
          const BrcbRepeatParams& strides) {
  model::broadcast_blocks(dst.place, src.place, repeats, strides);
}

template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, int64_t base, int64_t count) {
  model::gather(dst.place, src.place, offsets.place, base, count);
}

template <class T>
void TransDataTo5HD(const LocalTensor<T> (&dstList)[NCHW_CONV_ADDR_LIST_SIZE],
                    const LocalTensor<T> (&srcList)[NCHW_CONV_ADDR_LIST_SIZE],
                    const TransDataTo5HDParams& params) {
  model::Local dst[NCHW_CONV_ADDR_LIST_SIZE], src[NCHW_CONV_ADDR_LIST_SIZE];
  for (int i = 0; i < NCHW_CONV_ADDR_LIST_SIZE; ++i) {
    dst[i] = dstList[i].place;
    src[i] = srcList[i].place;
  }
  model::transpose_blocks(dst, src, params);
}
template <class T>
void TransDataTo5HD(uint64_t* dstList, uint64_t* srcList, const TransDataTo5HDParams& params) {
  model::Local dst[NCHW_CONV_ADDR_LIST_SIZE], src[NCHW_CONV_ADDR_LIST_SIZE];
  for (int i = 0; i < NCHW_CONV_ADDR_LIST_SIZE; ++i) {
    dst[i] = model::local_at(dstList[i], model::kTypeOf<T>);
    src[i] = model::local_at(srcList[i], model::kTypeOf<T>);
  }
  model::transpose_blocks(dst, src, params);
}

}  // namespace AscendC
