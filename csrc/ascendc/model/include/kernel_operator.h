// The host model of Ascend C on an Atlas A2 or A3. These headers only pass types,
// addresses and wide integers to a prebuilt library, so that a kernel compiles quickly.
#pragma once

#include "api/copy.h"
#include "api/cube.h"
#include "api/pipe.h"
#include "api/vector.h"

#define __aicore__
#define __global__
#define __gm__
#define __vector__
// The model tells the other types of kernel by their addresses.
#define __cube__ __attribute__((section("mfusion_cube")))
#define __mix__(cubes, vectors) __attribute__((section("mfusion_mix_" #cubes "_" #vectors)))
#define __schedmode__(mode)
#define GM_ADDR uint8_t*
#define ASCEND_IS_AIC (::mfusion::model::is_cube())
#define ASCEND_IS_AIV (!::mfusion::model::is_cube())

#define MFUSION_SECTION(name)                                                         \
  extern "C" const char __start_##name[] __attribute__((weak, visibility("hidden"))); \
  extern "C" const char __stop_##name[] __attribute__((weak, visibility("hidden")))
MFUSION_SECTION(mfusion_cube);
MFUSION_SECTION(mfusion_mix_0_1);
MFUSION_SECTION(mfusion_mix_1_2);

namespace mfusion::model {

template <class Kernel, class Body>
static void launch_kernel(Kernel* kernel, int64_t blocks, void* /*stream*/, Body body) {
  auto is_in = [address = reinterpret_cast<uintptr_t>(kernel)](const char* begin, const char* end) {
    return address >= reinterpret_cast<uintptr_t>(begin) &&
           address < reinterpret_cast<uintptr_t>(end);
  };
  KernelType type = KernelType::kVector;
  if (is_in(__start_mfusion_cube, __stop_mfusion_cube)) type = KernelType::kCube;
  if (is_in(__start_mfusion_mix_0_1, __stop_mfusion_mix_0_1)) type = KernelType::kVectorsTogether;
  if (is_in(__start_mfusion_mix_1_2, __stop_mfusion_mix_1_2)) type = KernelType::kMixed;
  launch([](void* closure) { (*static_cast<Body*>(closure))(); }, &body, blocks, type);
}

}  // namespace mfusion::model

#define MFUSION_LAUNCH(kernel, blocks, stream, ...) \
  ::mfusion::model::launch_kernel(kernel, blocks, stream, [&] { kernel(__VA_ARGS__); })
#define MFUSION_FAIL(n) ::mfusion::model::fail(n)

// The chip has no such type.
#pragma GCC poison double
