// Copies between GM and UB.
#pragma once

#include "tensors.h"

namespace AscendC {

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, int64_t count) {
  model::copy(dst.place, src.place, count);
}
template <class T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, int64_t count) {
  model::copy(dst.place, src.place, count);
}
template <class T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t count) {
  model::copy(dst.place, src.place, count);
}

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& rows, const DataCopyPadExtParams<T>& pad) {
  model::copy_padded(dst.place, src.place, rows, pad.leftPadding, pad.rightPadding,
                     pad.isPad ? &pad.paddingValue : nullptr);
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& rows) {
  model::copy_padded(dst.place, src.place, rows);
}

template <class T>
void SetAtomicAdd() {
  model::set_atomic(model::Combine::kSum, model::kTypeOf<T>);
}
template <class T>
void SetAtomicMax() {
  model::set_atomic(model::Combine::kMax, model::kTypeOf<T>);
}
template <class T>
void SetAtomicMin() {
  model::set_atomic(model::Combine::kMin, model::kTypeOf<T>);
}
inline void SetAtomicNone() { model::set_atomic(model::Combine::kNone, model::Type::kFloat); }

}  // namespace AscendC
