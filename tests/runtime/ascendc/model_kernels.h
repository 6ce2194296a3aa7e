// What the kernels that test the host model share.
#pragma once

#include "abi.h"
#include "kernel_operator.h"

using namespace AscendC;

struct Tiling {
  MfusionTiling common;
  int64_t blocks, option, count;
};

template <class T>
GlobalTensor<T> global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <HardEvent event>
void order() {
  TEventID id = GetTPipePtr()->FetchEventID(event);
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

template <class T>
void load(const LocalTensor<T>& dst, const GlobalTensor<T>& src, int64_t count) {
  DataCopyPad(dst, src, {1, count * int64_t{sizeof(T)}, 0, 0, 0}, {});
}

template <class T>
void store(const GlobalTensor<T>& dst, const LocalTensor<T>& src, int64_t count) {
  DataCopyPad(dst, src, {1, count * int64_t{sizeof(T)}, 0, 0, 0});
}

// Exports `name` as the launch of a kernel with one input, one output and a workspace. The braces
// that follow are the body of a member of `Base`.
#define TYPED_KERNEL(type, Base, name)                                                            \
  struct name##_body : Base {                                                                     \
    using Base::Base;                                                                             \
    __aicore__ inline void run();                                                                 \
  };                                                                                              \
  extern "C" __global__ type void name##_kernel(GM_ADDR x, GM_ADDR y, GM_ADDR w, Tiling tiling) { \
    name##_body(x, y, w, tiling).run();                                                           \
  }                                                                                               \
  extern "C" void name(const Tiling* tiling, GM_ADDR* buffers, GM_ADDR workspace, void* stream) { \
    MFUSION_LAUNCH(name##_kernel, tiling->blocks, stream, buffers[0], buffers[1], workspace,      \
                   *tiling);                                                                      \
  }                                                                                               \
  __aicore__ inline void name##_body::run()
