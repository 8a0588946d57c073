#include "tests/kernels/estimate.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_format.h"

namespace fp8serve::kernel_test {

double SumError(int64_t terms) { return (4 + 2 * std::sqrt(terms)) * kRoundoff; }

void Estimate::IgnoreRow(int64_t row, int64_t columns) {
  std::fill_n(values.begin() + row * columns, columns, kNan);
  std::fill_n(errors.begin() + row * columns, columns, kInf);
}

Estimate Within(const Values& values, double error) {
  return {values, Values(values.size(), error)};
}

testing::AssertionResult Matches(const Values& actual, const Estimate& expected, DType dtype,
                                 int64_t columns) {
  if (actual.empty() || actual.size() != expected.values.size()) {
    return testing::AssertionFailure() << actual.size() << " values for " << expected.values.size();
  }
  int64_t wrong = 0;
  std::string examples;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double value = expected.values[i];
    const double error = expected.errors[i];
    if (expected.Ignores(i) || std::abs(actual[i] - value) <= error) continue;
    if (Round(value - error, dtype) <= actual[i] && actual[i] <= Round(value + error, dtype)) {
      continue;
    }
    if (++wrong > 3) continue;
    absl::StrAppendFormat(&examples, "\n  row %d, column %d is %.9g, expected %.9g +- %.3g",
                          i / columns, i % columns, actual[i], value, error);
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << absl::StrFormat("%d of %d %s values are wrong:%s", wrong,
                                                        actual.size(), DTypeName(dtype), examples);
}

Values RandomIn(DType dtype, int64_t count, uint64_t seed, double deviation, double mean) {
  return Round(Random(count, seed, deviation, mean), dtype);
}

Values RowsOf(const Values& matrix, int64_t columns, int64_t first, int64_t count) {
  return {matrix.begin() + first * columns, matrix.begin() + (first + count) * columns};
}

bool AllFinite(const Values& values) {
  return std::all_of(values.begin(), values.end(), [](double x) { return std::isfinite(x); });
}

Values FiniteValuesOf(DType dtype) {
  std::string bytes;
  for (int code = 0; code < 1 << (8 * ElementBytes(dtype)); ++code) {
    bytes += static_cast<char>(code);
    if (!IsFp8(dtype)) bytes += static_cast<char>(code >> 8);
  }
  Values values = reference::Decode(bytes, dtype);
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  return values;
}

Values AroundTies(DType dtype, int64_t stride) {
  Values values = FiniteValuesOf(dtype);
  std::sort(values.begin(), values.end());
  Values points;
  for (size_t i = 1; i < values.size(); i += stride) {
    const auto tie = static_cast<float>((values[i - 1] + values[i]) / 2);
    points.insert(points.end(),
                  {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
  }
  return points;
}

}  // namespace fp8serve::kernel_test
