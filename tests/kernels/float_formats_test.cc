// The scalar conversions that both back ends share, against the float64 definitions and CUDA's own.

#include "kernels/float_formats.h"

#include <cstring>

#include "tests/kernels/kernel_test.h"

#ifdef FP8SERVE_HAS_CUDA_HEADERS
#include <cuda_fp8.h>
#endif

namespace fp8serve::kernel_test {
namespace {

constexpr DType kNarrowDTypes[] = {DType::kFp16, DType::kBf16, DType::kFp8E4M3, DType::kFp8E5M2};

std::string BytesOfCode(uint32_t code, DType dtype) {
  return {reinterpret_cast<const char*>(&code), static_cast<size_t>(ElementBytes(dtype))};
}

uint32_t CodeFrom(float x, DType dtype) {
  return VisitStorageType(dtype, [x](auto type) {
    const auto narrow = FromFloat<decltype(type)>(x);
    uint32_t code = 0;
    std::memcpy(&code, &narrow, sizeof(narrow));
    return code;
  });
}

float ValueFrom(uint32_t code, DType dtype) {
  return VisitStorageType(dtype, [code](auto narrow) {
    std::memcpy(&narrow, &code, sizeof(narrow));
    return ToFloat(narrow);
  });
}

// Every FP16 and BF16 value, NaNs included, and the ties of `dtype` with their neighbours.
Values HardInputsFor(DType dtype) {
  Values inputs = AroundTies(dtype);
  for (const DType source : {DType::kFp16, DType::kBf16}) {
    for (uint32_t code = 0; code <= 0xFFFF; ++code) {
      inputs.push_back(reference::Decode(BytesOfCode(code, source), source)[0]);
    }
  }
  inputs.insert(inputs.end(),
                {0x1.FFDFFEp15, 0x1.FFEp15, 0x1.FEFFFEp127, 0x1.FFp127, kFloatMax, 0x1p-149});
  return inputs;
}

TEST(FloatFormatsTest, EveryCodeDecodesAsDefined) {
  for (const DType dtype : kNarrowDTypes) {
    for (uint32_t code = 0; code < 1U << (8 * ElementBytes(dtype)); ++code) {
      const double expected = reference::Decode(BytesOfCode(code, dtype), dtype)[0];
      const double value = ValueFrom(code, dtype);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(value)
                                       : BitCast<uint64_t>(value) == BitCast<uint64_t>(expected))
          << DTypeName(dtype) << " code " << code << " is " << value << ", not " << expected;
    }
  }
}

TEST(FloatFormatsTest, EveryFp16AndBf16ValueAndEveryTieEncodesAsDefined) {
  for (const DType dtype : kNarrowDTypes) {
    for (const double x : HardInputsFor(dtype)) {
      ASSERT_EQ(BytesOfCode(CodeFrom(x, dtype), dtype), reference::Encode({&x, 1}, dtype))
          << x << " as " << DTypeName(dtype);
    }
  }
}

TEST(FloatFormatsTest, GivesTheLandmarksOfTheFp8Formats) {
  const std::pair<float, uint32_t> e4m3[] = {{1, 0x38},       {448, 0x7E},       {465, 0x7E},
                                             {1000, 0x7E},    {-INFINITY, 0xFE}, {0x1p-6F, 0x08},
                                             {0x1p-9F, 0x01}, {-0x1p-10F, 0x80}, {NAN, 0x7F}};
  for (const auto& [x, code] : e4m3) EXPECT_EQ(CodeFrom(x, DType::kFp8E4M3), code) << x;
  const std::pair<float, uint32_t> e5m2[] = {
      {1, 0x3C}, {57344, 0x7B}, {INFINITY, 0x7B}, {0x1p-16F, 0x01}};
  for (const auto& [x, code] : e5m2) EXPECT_EQ(CodeFrom(x, DType::kFp8E5M2), code) << x;
}

#ifdef FP8SERVE_HAS_CUDA_HEADERS
uint32_t CudaFp8From(uint16_t code, DType source, __nv_fp8_interpretation_t format) {
  return source == DType::kFp16 ? __nv_cvt_halfraw_to_fp8({code}, __NV_SATFINITE, format)
                                : __nv_cvt_bfloat16raw_to_fp8({code}, __NV_SATFINITE, format);
}
#endif

TEST(FloatFormatsTest, Fp8AgreesWithCudaOnEveryFp16AndBf16Input) {
#ifdef FP8SERVE_HAS_CUDA_HEADERS
  for (const DType fp8 : {DType::kFp8E4M3, DType::kFp8E5M2}) {
    const auto format = fp8 == DType::kFp8E4M3 ? __NV_E4M3 : __NV_E5M2;
    for (const DType source : {DType::kFp16, DType::kBf16}) {
      for (uint32_t code = 0; code <= 0xFFFF; ++code) {
        ASSERT_EQ(CodeFrom(ValueFrom(code, source), fp8), CudaFp8From(code, source, format))
            << DTypeName(source) << " code " << code << " as " << DTypeName(fp8);
      }
    }
    for (const double x : AroundTies(fp8)) {
      ASSERT_EQ(CodeFrom(x, fp8), __nv_cvt_float_to_fp8(x, __NV_SATFINITE, format)) << x;
    }
    for (uint32_t code = 0; code <= 0xFF; ++code) {
      ASSERT_EQ(CodeFrom(ValueFrom(code, fp8), DType::kFp16),
                __nv_cvt_fp8_to_halfraw(code, format).x)
          << code;
    }
  }
#else
  GTEST_SKIP() << "needs cuda_fp8.h, and the build found no CUDA toolkit";
#endif
}

}  // namespace
}  // namespace fp8serve::kernel_test
