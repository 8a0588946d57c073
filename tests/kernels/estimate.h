#pragma once

// How results are judged. A reference gives each element's exact value and a bound on the error of
// FP32 arithmetic. Rounding is monotonic, so what is stored must lie between the roundings of the
// two ends: there is no tolerance for the storage dtype, and a second rounding shows.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/dtype.h"
#include "tests/support/reference_numerics.h"

namespace fp8serve::kernel_test {

using reference::kComputeDTypes;
using reference::Random;
using reference::Round;
using reference::Values;

inline constexpr DType kStorageDTypes[] = {DType::kFp32, DType::kFp16, DType::kBf16,
                                           DType::kFp8E4M3, DType::kFp8E5M2};

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

// The largest relative error of one FP32 operation.
inline constexpr double kRoundoff = 0x1p-24;

// The error of an FP32 sum of products, relative to the sum of their magnitudes. Roundings add up
// like a random walk; this is over six deviations of the worst order, one term after another.
double SumError(int64_t terms);

struct Estimate {
  Values values;
  Values errors;

  void Add(double value, double error) {
    values.push_back(value);
    errors.push_back(error);
  }
  void IgnoreRow(int64_t row, int64_t columns);
  bool Ignores(int64_t index) const { return std::isnan(values[index]) && errors[index] == kInf; }
};

Estimate Within(const Values& values, double error);
inline Estimate Exactly(const Values& values) { return Within(values, 0); }

// Whether `actual`, rows of `columns` values of `dtype`, can be `expected` rounded once.
testing::AssertionResult Matches(const Values& actual, const Estimate& expected, DType dtype,
                                 int64_t columns);

// Normally distributed, and exact in `dtype`.
Values RandomIn(DType dtype, int64_t count, uint64_t seed, double deviation = 1, double mean = 0);

Values RowsOf(const Values& matrix, int64_t columns, int64_t first, int64_t count);

bool AllFinite(const Values& values);

// In the order of their codes.
Values FiniteValuesOf(DType dtype);

// Every `stride`th midpoint between neighbours in `dtype`, each with the FP32 value on either side.
Values AroundTies(DType dtype, int64_t stride = 1);

}  // namespace fp8serve::kernel_test
