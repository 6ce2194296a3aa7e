// The cube: copies into L1, loads into L0, Mmad and Fixpipe. Fields that the model lacks keep the
// chip's defaults.
#pragma once

#include "tensors.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

struct Nd2NzParams {
  int64_t ndNum = 0, nValue = 0, dValue = 0, srcDValue = 0, dstNzC0Stride = 0, dstNzNStride = 0;
};

struct DataCopyParams {
  int64_t blockCount = 1, blockLen = 0;
};

struct LoadData2DParams {
  int64_t repeatTimes = 0, srcStride = 0, dstGap = 0;
};

struct LoadData2dTransposeParams {
  int64_t repeatTimes = 0, srcStride = 0, dstGap = 0, dstFracGap = 0;
};

struct MmadParams {
  int64_t m = 0, n = 0, k = 0;
  bool cmatrixInitVal = true, kDirectionAlign = false;
};

struct FixpipeParamsV220 {
  int64_t nSize = 0, mSize = 0, srcStride = 0, dstStride = 0;
  QuantMode_t quantPre = NoQuant;
  bool reluEn = false;
};

}  // namespace AscendC

#pragma GCC visibility push(default)
namespace mfusion::model {

void copy_to_fractals(const Local& dst, const Global& src, const AscendC::Nd2NzParams& params);
void copy_bias(const Local& dst, const Local& src, const AscendC::DataCopyParams& params);
void load_fractals(const Local& dst, const Local& src, const AscendC::LoadData2DParams& params);
void load_squares(const Local& dst, const Local& src,
                  const AscendC::LoadData2dTransposeParams& params);
void multiply(const Local& c, const Local& a, const Local& b, const Local* bias,
              const AscendC::MmadParams& params);
void put_results(const Global& dst, const Local& src, const AscendC::FixpipeParamsV220& params);

}  // namespace mfusion::model
#pragma GCC visibility pop

namespace AscendC {

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params) {
  model::copy_to_fractals(dst.place, src.place, params);
}
template <class T, class U>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const DataCopyParams& params) {
  model::copy_bias(dst.place, src.place, params);
}
template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData2DParams& params) {
  model::load_fractals(dst.place, src.place, params);
}
template <class T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params) {
  model::load_squares(dst.place, src.place, params);
}
template <class Sum, class T>
void Mmad(const LocalTensor<Sum>& c, const LocalTensor<T>& a, const LocalTensor<T>& b,
          const MmadParams& params) {
  model::multiply(c.place, a.place, b.place, nullptr, params);
}
template <class Sum, class T>
void Mmad(const LocalTensor<Sum>& c, const LocalTensor<T>& a, const LocalTensor<T>& b,
          const LocalTensor<Sum>& bias, const MmadParams& params) {
  model::multiply(c.place, a.place, b.place, &bias.place, params);
}
template <class T, class Sum>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<Sum>& src,
             const FixpipeParamsV220& params) {
  model::put_results(dst.place, src.place, params);
}

}  // namespace AscendC
