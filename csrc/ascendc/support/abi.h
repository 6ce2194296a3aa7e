// What the launcher knows of a compiled Ascend C kernel.
#pragma once

#include <stdint.h>

// The start of a kernel's tiling, whose other fields are its own.
struct MfusionTiling {
  int64_t workspace_bytes;  // a multiple of 512
  int32_t launches;         // 0 if there is nothing to compute
};

extern "C" {

int64_t mfusion_tiling_bytes();

// Fills `tiling` for a chip with `cores` vector cores. It touches no device, and returns false if
// not even the smallest tile fits on chip.
bool mfusion_tile(const int64_t* arguments, int32_t cores, MfusionTiling* tiling);

// Puts the kernel's phases on `stream`. `buffers` holds the inputs and then the outputs.
void mfusion_launch(const MfusionTiling* tiling, void* const* buffers, void* workspace,
                    void* stream);
}
