// Mmad and Fixpipe. L0C holds strips of 16 columns, one after the other.
#include "include/api/cube.h"

#include "global_memory.h"
#include "numbers.h"

namespace mfusion::model {
namespace {

constexpr int64_t kMaxSize = 4095;
constexpr int64_t kSumBytes = 4, kStripBytes = kFractalRows * kSumBytes;

int64_t parts(int64_t size, int64_t each) { return round_up(size, each) / each; }

// A factor in L0. Each line of a fractal is a row of A, or a column of B.
struct Factor {
  int64_t address, lines;
  int64_t line_step, depth_step;  // between fractals
};

template <class Sum>
struct Unpacked {
  std::vector<Sum> values;  // depth by lines
  std::vector<bool> is_undefined;
};

template <class T, class Sum>
Unpacked<Sum> unpack(const Core& core, const Factor& factor, int64_t depth) {
  constexpr int64_t kWidth = kBlockBytes / sizeof(T);
  Unpacked<Sum> result{std::vector<Sum>(depth * factor.lines), std::vector<bool>(factor.lines)};
  for (int64_t line = 0; line < factor.lines; ++line) {
    Bits<T> shadow = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t fractal =
          line / kFractalRows * factor.line_step + k / kWidth * factor.depth_step;
      const uint8_t* at = core.ub + factor.address + fractal * kFractalBytes +
                          line % kFractalRows * kBlockBytes + k % kWidth * sizeof(T);
      result.values[k * factor.lines + line] = widen(load<T>(at));
      shadow |= load<Bits<T>>(at + core.shadow);
    }
    result.is_undefined[line] = shadow;
  }
  return result;
}

template <class T, class Sum>
void accumulate(Core& core, int64_t c, const Factor& a, const Factor& b, const Local* bias,
                const AscendC::MmadParams& params) {
  const auto left = unpack<T, Sum>(core, a, params.k), right = unpack<T, Sum>(core, b, params.k);
  const int64_t m = params.m, n = params.n, strip = round_up(m, kFractalRows) * kStripBytes;
  std::vector<Sum> sums(n);
  for (int64_t row = 0; row < m; ++row) {
    std::fill(sums.begin(), sums.end(), 0);
    for (int64_t k = 0; k < params.k; ++k) {
      const Sum x = left.values[k * m + row], *y = &right.values[k * n];
      for (int64_t column = 0; column < n; ++column) sums[column] += x * y[column];
    }
    for (int64_t column = 0; column < n; ++column) {
      uint8_t* to = core.ub + c + column / kFractalRows * strip + row * kStripBytes +
                    column % kFractalRows * kSumBytes;
      const uint8_t* start = params.cmatrixInitVal ? nullptr
                             : bias                ? core.ub + bias->address + column * kSumBytes
                                                   : to;
      const bool is_undefined = left.is_undefined[row] || right.is_undefined[column] ||
                                (start && load<uint32_t>(start + core.shadow));
      store(to, start ? add(load<Sum>(start), sums[column]) : sums[column]);
      store(to + core.shadow, is_undefined ? ~0u : 0u);
    }
  }
}

template <class T, class Sum>
void put_rows(Core& core, const Global& dst, int64_t src,
              const AscendC::FixpipeParamsV220& params) {
  const int64_t bytes = params.nSize * sizeof(T), pitch = params.dstStride * sizeof(T);
  const auto& tensor = core.gm.find(dst, (params.mSize - 1) * pitch + bytes, true);
  std::vector<T> line(params.nSize);
  for (int64_t row = 0; row < params.mSize; ++row) {
    auto at = [&](int64_t column) {
      return core.ub + src + (column / kFractalRows * params.srcStride + row) * kStripBytes +
             column % kFractalRows * kSumBytes;
    };
    for (int64_t column = 0; column < params.nSize; ++column) {
      const Sum sum = load<Sum>(at(column));
      line[column] = narrow<T>(params.reluEn ? maximum(sum, Sum{0}) : sum);
    }
    const int64_t to = address_of(dst) + row * pitch;
    core.gm.write(core, tensor, to, bytes, reinterpret_cast<const uint8_t*>(line.data()));
    for (int64_t column = 0; column < params.nSize; ++column) {
      if (load<uint32_t>(at(column) + core.shadow))
        core.gm.poison(tensor, to + column * sizeof(T), sizeof(T));
    }
  }
}

}  // namespace

void multiply(const Local& c, const Local& a, const Local& b, const Local* bias,
              const AscendC::MmadParams& params) {
  Core& core = enter("Mmad");
  check_field("m", params.m, 0, kMaxSize);
  check_field("n", params.n, 0, kMaxSize);
  check_field("k", params.k, 0, kMaxSize);
  if (params.m == 1)
    refuse(Rule::kField, "with m of 1 it reads A as a vector, which the model does not");
  check_type(Types<int8_t, half, bfloat16_t, float>{}, a.type);
  if (c.type != (a.type == Type::kInt8 ? Type::kInt32 : Type::kFloat)) refuse_type(c.type);
  if (!params.m || !params.n || !params.k) return;

  const int64_t rows = parts(params.m, kFractalRows), columns = parts(params.n, kFractalRows);
  const int64_t depth = parts(params.k * size_of(a.type), kBlockBytes);
  const int64_t pitch =
      params.kDirectionAlign && a.type == Type::kFloat ? round_up(depth, 2) : depth;
  auto use = [&](const char* role, const Local& tensor, int64_t bytes, const Memory& memory) {
    core.check(role, tensor, bytes, memory);
    core.access(tensor.address, tensor.address + bytes, &memory == &kL0C);
  };
  core.issue(PIPE_M);
  use("fm", a, rows * pitch * kFractalBytes, kL0A);
  use("filter", b, columns * depth * kFractalBytes, kL0B);
  if (bias) use("bias", *bias, params.n * kSumBytes, kBiasTable);
  use("dst", c, rows * columns * kFractalRows * kStripBytes, kL0C);
  // Only a small one needs a barrier before the next.
  if (params.m / kFractalRows * (params.n / kFractalRows) >= 10)
    core.finished[PIPE_M][PIPE_M] = core.issued[PIPE_M];
  core.counters.cube_multiplications += params.m * params.n * params.k;

  const Factor left{a.address, params.m, pitch, 1}, right{b.address, params.n, 1, columns};
  if (a.type == Type::kInt8)
    return accumulate<int8_t, int32_t>(core, c.address, left, right, bias, params);
  with_type(Types<half, bfloat16_t, float>{}, a.type, [&](auto zero) {
    accumulate<decltype(zero), float>(core, c.address, left, right, bias, params);
  });
}

void put_results(const Global& dst, const Local& src, const AscendC::FixpipeParamsV220& params) {
  Core& core = enter("Fixpipe");
  check_field("nSize", params.nSize, 0, kMaxSize);
  check_field("mSize", params.mSize, 0, 8192);
  check_field("srcStride", params.srcStride, 0, UINT16_MAX);
  check_field("dstStride", params.dstStride, 1, UINT32_MAX);
  if (params.nSize % kFractalRows)
    refuse(Rule::kLength, "nSize is %ld, not a multiple of 16", params.nSize);
  check_type(Types<float, int32_t>{}, src.type);
  const Type made[] = {src.type, Type::kHalf, Type::kBfloat16};
  if (dst.type != made[params.quantPre] ||
      (params.quantPre != NoQuant && src.type != Type::kFloat)) {
    refuse(Rule::kDtype, "its quantPre does not turn %s into %s", name_of(src.type),
           name_of(dst.type));
  }
  if (!params.nSize || !params.mSize) return;
  if (params.mSize > 1 && params.dstStride < params.nSize)
    refuse(Rule::kOverlap, "its rows overlap in dst");

  const int64_t bytes =
      ((params.nSize / kFractalRows - 1) * params.srcStride + params.mSize) * kStripBytes;
  core.check("src", src, bytes, kStripBytes);
  core.check("src", {src.type, src.buffer, src.lease, core.buffers[src.buffer].begin}, 0, kL0C);
  core.issue(PIPE_FIX);
  core.access(src.address, src.address + bytes, false);
  ++core.counters.copies;
  if (core.queues[core.buffers[src.buffer].queue].count > 1) {
    core.counters.double_buffered_bytes += params.mSize * params.nSize * size_of(dst.type);
  }
  if (src.type == Type::kInt32) return put_rows<int32_t, int32_t>(core, dst, src.address, params);
  with_type(Types<half, bfloat16_t, float>{}, dst.type,
            [&](auto zero) { put_rows<decltype(zero), float>(core, dst, src.address, params); });
}

}  // namespace mfusion::model
