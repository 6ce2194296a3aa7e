// Cores, buffers, queues and synchronisation.
#pragma once

#include "tensors.h"

namespace AscendC {

inline int64_t GetBlockIdx() { return model::block_index(); }
inline int64_t GetBlockNum() { return model::block_count(); }
inline void Trap() { model::trap(); }

template <bool vectorsOnly = true>
void SyncAll() {
  model::sync_all(vectorsOnly);
}
template <uint8_t mode, pipe_t pipe>
void CrossCoreSetFlag(int64_t id) {
  static_assert(mode == 2, "the model has only the flags between a cube and its vector cores");
  model::set_cross_flag(pipe, id);
}
inline void CrossCoreWaitFlag(int64_t id) { model::wait_cross_flag(id); }

template <pipe_t pipe>
void PipeBarrier() {
  model::barrier(pipe);
}
template <HardEvent event>
void SetFlag(int64_t id) {
  model::set_flag(event, id);
}
template <HardEvent event>
void WaitFlag(int64_t id) {
  model::wait_flag(event, id);
}

template <TPosition position, int32_t depth>
struct TQue {
  static_assert(position != TPosition::VECCALC, "VECCALC is for a TBuf");

  template <class T>
  LocalTensor<T> AllocTensor() {
    return {model::alloc_tensor(queue, model::kTypeOf<T>)};
  }
  template <class T>
  void EnQue(const LocalTensor<T>& tensor) {
    model::enqueue(queue, tensor.place);
  }
  template <class T>
  LocalTensor<T> DeQue() {
    return {model::dequeue(queue, model::kTypeOf<T>)};
  }
  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    model::free_tensor(queue, tensor.place);
  }

  model::Queue queue{};
};

template <TPosition position = TPosition::VECCALC>
struct TBuf {
  template <class T>
  LocalTensor<T> Get() {
    return {model::get_buffer(queue, model::kTypeOf<T>)};
  }

  model::Queue queue{};
};

class TPipe {
 public:
  TPipe() { model::open_pipe(this); }
  TPipe(const TPipe&) = delete;
  ~TPipe() { Destroy(); }
  void Destroy() { model::close_pipe(this); }

  template <TPosition position, int32_t depth>
  void InitBuffer(TQue<position, depth>& queue, int64_t count, int64_t bytes) {
    queue.queue = model::init_buffers(position, depth, count, bytes);
  }
  template <TPosition position>
  void InitBuffer(TBuf<position>& buffer, int64_t bytes) {
    static_assert(position <= TPosition::VECCALC, "the model's cube has queues only");
    buffer.queue = model::init_buffers(TPosition::VECCALC, 0, 1, bytes);
  }

  TEventID FetchEventID(HardEvent event) { return model::fetch_event(event); }
  template <HardEvent event>
  TEventID FetchEventID() {
    return model::fetch_event(event);
  }
  template <HardEvent event>
  TEventID AllocEventID() {
    return model::alloc_event(event);
  }
  template <HardEvent event>
  void ReleaseEventID(TEventID id) {
    model::release_event(event, id);
  }
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  return static_cast<AscendC::TPipe*>(mfusion::model::current_pipe());
}
