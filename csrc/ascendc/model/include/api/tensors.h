// Tensors in UB and in GM.
#pragma once

#include "calls.h"

namespace AscendC {

template <class T>
struct LocalTensor {
  LocalTensor operator[](int64_t offset) const {
    return {{place.type, place.buffer, place.lease, place.address + offset * int64_t{sizeof(T)}}};
  }
  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return {{model::kTypeOf<U>, place.buffer, place.lease, place.address}};
  }
  T GetValue(int64_t index) const {
    T value;
    model::get_value(place, index, &value);
    return value;
  }
  void SetValue(int64_t index, T value) const { model::set_value(place, index, &value); }
  uint64_t GetPhyAddr() const { return place.address; }

  model::Local place{model::kTypeOf<T>, 0, 0, 0};
};

template <class T>
struct GlobalTensor {
  void SetGlobalBuffer(T* base) { place = {place.type, base, 0, -1}; }
  void SetGlobalBuffer(T* base, int64_t count) {
    place = {place.type, base, 0, count * int64_t{sizeof(T)}};
  }
  GlobalTensor operator[](int64_t offset) const {
    return {{place.type, place.base, place.offset + offset * int64_t{sizeof(T)}, place.size}};
  }
  T GetValue(int64_t index) const {
    T value;
    model::get_value(place, index, &value);
    return value;
  }
  void SetValue(int64_t index, T value) { model::set_value(place, index, &value); }

  model::Global place{model::kTypeOf<T>, nullptr, 0, -1};
};

template <class T, CacheLine lines, DcciDst = DcciDst::CACHELINE_ALL>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& tensor) {
  model::clean_cache(tensor.place, lines);
}

}  // namespace AscendC
