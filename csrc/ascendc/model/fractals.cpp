// Brings the cube its operands. A fractal is 16 rows of 32 bytes.
#include "global_memory.h"
#include "include/api/cube.h"
#include "numbers.h"

namespace mfusion::model {
namespace {

using Factors = Types<int8_t, half, bfloat16_t, float>;

template <class Params>
void check_repeats(const Params& params) {
  check_field("repeatTimes", params.repeatTimes, 0, kMaxRepeats);
  check_field("srcStride", params.srcStride, 0, UINT16_MAX);
  check_field("dstGap", params.dstGap, 0, UINT16_MAX);
}

void start_load(Core& core, const Local& dst, int64_t dst_bytes, const Local& src,
                int64_t src_bytes) {
  check_type(Factors{}, dst.type);
  core.check("dst", dst, dst_bytes, core.check("dst", dst, 0, 1).memory == &kL0B ? kL0B : kL0A);
  core.check("src", src, src_bytes, kL1);
  core.issue(PIPE_MTE1);
}

// The square's two fractals lie one below the other for 8-bit types, and side by side for 32-bit.
template <class T>
void transpose_square(uint8_t* first, uint8_t* second, const uint8_t* from) {
  constexpr int64_t kWidth = kBlockBytes / sizeof(T), kSide = std::max(kWidth, kFractalRows);
  for (int64_t row = 0; row < kSide; ++row) {
    for (int64_t column = 0; column < kSide; ++column) {
      const uint8_t* source =
          from + row / kWidth * kFractalBytes + column * kBlockBytes + row % kWidth * sizeof(T);
      uint8_t* fractal = row < kFractalRows && column < kWidth ? first : second;
      std::memcpy(fractal + row % kFractalRows * kBlockBytes + column % kWidth * sizeof(T), source,
                  sizeof(T));
    }
  }
}

}  // namespace

void copy_to_fractals(const Local& dst, const Global& src, const AscendC::Nd2NzParams& params) {
  Core& core = enter("DataCopy");
  check_type(Factors{}, dst.type);
  check_field("ndNum, in the model,", params.ndNum, 1, 1);
  check_field("dstNzNStride, in the model,", params.dstNzNStride, 1, 1);
  check_field("nValue", params.nValue, 0, 16384);
  check_field("dValue", params.dValue, 0, UINT16_MAX);
  check_field("srcDValue", params.srcDValue, 1, UINT16_MAX);
  check_field("dstNzC0Stride", params.dstNzC0Stride, 1, 16384);
  const int64_t rows = params.nValue, bytes = params.dValue * size_of(dst.type);
  if (!rows || !bytes) return;
  const int64_t pitch = params.srcDValue * size_of(dst.type),
                step = params.dstNzC0Stride * kBlockBytes;
  const int64_t blocks = round_up(bytes, kBlockBytes) / kBlockBytes;
  if (blocks > 1 && params.dstNzC0Stride < rows)
    refuse(Rule::kOverlap, "its columns overlap in L1");
  const auto& tensor = core.gm.find(src, (rows - 1) * pitch + bytes, false);
  const Buffer& buffer = core.check("dst", dst, (blocks - 1) * step + rows * kBlockBytes, kL1);
  core.issue(PIPE_MTE2);
  ++core.counters.copies;
  if (core.queues[buffer.queue].count > 1) core.counters.double_buffered_bytes += rows * bytes;
  for (int64_t at = dst.address; at < dst.address + blocks * step; at += step) {
    core.access(at, at + rows * kBlockBytes, true);
  }
  std::vector<uint8_t> line(blocks * kBlockBytes), shadow(line.size());  // padded with zeros
  for (int64_t row = 0; row < rows; ++row) {
    core.gm.read(core, tensor, address_of(src) + row * pitch, bytes, line.data(), shadow.data());
    for (int64_t block = 0; block < blocks; ++block) {
      uint8_t* to = core.ub + dst.address + block * step + row * kBlockBytes;
      std::memcpy(to, &line[block * kBlockBytes], kBlockBytes);
      std::memcpy(to + core.shadow, &shadow[block * kBlockBytes], kBlockBytes);
    }
  }
}

void load_fractals(const Local& dst, const Local& src, const AscendC::LoadData2DParams& params) {
  Core& core = enter("LoadData");
  check_repeats(params);
  if (!params.repeatTimes) return;
  const int64_t last = params.repeatTimes - 1;
  const int64_t dst_step = (params.dstGap + 1) * kFractalBytes,
                src_step = params.srcStride * kFractalBytes;
  start_load(core, dst, last * dst_step + kFractalBytes, src, last * src_step + kFractalBytes);
  for (int64_t repeat = 0; repeat <= last; ++repeat) {
    const int64_t to = dst.address + repeat * dst_step, from = src.address + repeat * src_step;
    core.access(from, from + kFractalBytes, false);
    core.access(to, to + kFractalBytes, true);
    core.move(to, from, kFractalBytes);
  }
}

void load_squares(const Local& dst, const Local& src,
                  const AscendC::LoadData2dTransposeParams& params) {
  Core& core = enter("LoadDataWithTranspose");
  check_repeats(params);
  check_field("dstFracGap", params.dstFracGap, 0, UINT16_MAX);
  if (!params.repeatTimes) return;
  const bool is_pair = size_of(dst.type) != 2;
  const int64_t last = params.repeatTimes - 1, square = (1 + is_pair) * kFractalBytes;
  const int64_t dst_step = (params.dstGap + 1) * kFractalBytes,
                src_step = params.srcStride * square;
  const int64_t second = is_pair * (params.dstFracGap + 1) * kFractalBytes;
  if (is_pair && second % dst_step == 0 && second / dst_step <= last) {
    refuse(Rule::kOverlap, "its fractals overlap in dst");
  }
  start_load(core, dst, last * dst_step + second + kFractalBytes, src, last * src_step + square);
  for (int64_t repeat = 0; repeat <= last; ++repeat) {
    const int64_t to = dst.address + repeat * dst_step, from = src.address + repeat * src_step;
    core.access(from, from + square, false);
    for (int64_t at : {to, to + second}) core.access(at, at + kFractalBytes, true);
    with_type(Factors{}, dst.type, [&](auto zero) {
      for (uint8_t* base : {core.ub, core.ub + core.shadow}) {
        transpose_square<decltype(zero)>(base + to, base + to + second, base + from);
      }
    });
  }
}

void copy_bias(const Local& dst, const Local& src, const AscendC::DataCopyParams& params) {
  Core& core = enter("DataCopy");
  check_type(Types<float>{}, dst.type);
  check_field("blockCount, in the model,", params.blockCount, 1, 1);
  check_field("blockLen", params.blockLen, 0, UINT16_MAX);
  const int64_t bytes = params.blockLen * 64, count = bytes / size_of(src.type);
  core.check("dst", dst, count * sizeof(float), kBiasTable);
  core.check("src", src, bytes, kL1);
  core.issue(PIPE_MTE1);
  core.access(src.address, src.address + bytes, false);
  core.access(dst.address, dst.address + count * sizeof(float), true);
  with_type(Floats{}, src.type, [&](auto zero) {
    using T = decltype(zero);
    for (int64_t i = 0; i < count; ++i) {
      const uint8_t* from = core.ub + src.address + i * sizeof(T);
      uint8_t* to = core.ub + dst.address + i * sizeof(float);
      store(to, widen(load<T>(from)));
      store(to + core.shadow, load<Bits<T>>(from + core.shadow) ? ~0u : 0u);
    }
  });
}

}  // namespace mfusion::model
