// The tensors and the workspace of one run.
#pragma once

#include "core.h"

namespace mfusion::model {

class GlobalMemory {
 public:
  struct Tensor {
    const char* kind;
    int32_t number;
    int64_t begin, end;
    bool writable;
    bool tracked;  // whether it shares memory with anything writable
  };

  GlobalMemory(void* const* buffers, const int64_t* bytes, int32_t inputs, int32_t outputs,
               void* workspace, int64_t workspace_bytes);

  // The tensor that has the `bytes` at `place`; refuses if there is none.
  const Tensor& find(const Global& place, int64_t bytes, bool writes) const;

  // These take bytes that `find` has accepted, for the core's current instruction. `read` fills
  // `shadow` with ones where the workspace is unwritten.
  void read(Core& core, const Tensor& tensor, int64_t address, int64_t bytes, void* data,
            uint8_t* shadow);
  void write(Core& core, const Tensor& tensor, int64_t address, int64_t bytes, const uint8_t* data);
  // Only the workspace may be left with undefined values, such as the padding of a product.
  void poison(const Tensor& tensor, int64_t address, int64_t bytes);

  void clean_cache(Core& core, const Global& place, AscendC::CacheLine lines);

  // All cores have finished what they began.
  void synchronise();

 private:
  void track(Core& core, const Tensor& tensor, int64_t address, int64_t bytes, bool writes);
  uint8_t* shadow_of(const Tensor& tensor, int64_t address);

  std::vector<Tensor> tensors_;  // the workspace is last
  std::vector<uint8_t> workspace_shadow_;
  Accesses accesses_{"GM"};
  std::map<int64_t, int64_t> line_writers_;  // the core whose scalar unit wrote each cache line
};

inline int64_t address_of(const Global& place) {
  return reinterpret_cast<intptr_t>(place.base) + place.offset;
}

}  // namespace mfusion::model
