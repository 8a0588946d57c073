#include "engine/calibration/keep_search.h"

#include <cmath>

#include "tests/support/status_matchers.h"

namespace fp8serve {
namespace {

using testing::ElementsAre;

// Independent errors, over a floor that keeping matrices does not remove.
absl::StatusOr<std::vector<bool>> KeepAmong(const std::vector<double>& errors, double max_error,
                                            double floor = 0) {
  return FindMatricesToKeep(errors, max_error, [&](const std::vector<bool>& kept) {
    double total = floor;
    for (size_t i = 0; i < errors.size(); ++i) total = std::hypot(total, kept[i] ? 0 : errors[i]);
    return total;
  });
}

TEST(KeepSearchTest, KeepsTheWorstAndNoMoreThanNeeded) {
  const std::vector<double> errors = {3, 84, 4, 12};
  EXPECT_THAT(ValueOf(KeepAmong(errors, 13.1)), ElementsAre(false, true, false, false));
  EXPECT_THAT(ValueOf(KeepAmong(errors, 12.9)), ElementsAre(false, true, false, true));
  EXPECT_THAT(ValueOf(KeepAmong(errors, 4.9)), ElementsAre(false, true, true, true));
  EXPECT_THAT(ValueOf(KeepAmong(errors, 1)), ElementsAre(true, true, true, true));
}

TEST(KeepSearchTest, SaysWhatIsInReach) {
  EXPECT_TRUE(FailsWith(KeepAmong({3, 4}, 0.1, 0.25), absl::StatusCode::kOutOfRange, {"0.25"}));
}

TEST(KeepSearchTest, ReleasesAMatrixThatOnlyHurtsBesideAnother) {
  const std::vector<double> own = {9, 8, 5, 1};
  const auto error = [&](const std::vector<bool>& kept) {
    return (kept[0] ? 0 : 9) + (kept[2] ? 0 : 5) + (kept[1] || kept[0] ? 0 : 8) + (kept[3] ? 0 : 1);
  };
  EXPECT_THAT(ValueOf(FindMatricesToKeep(own, 2, error)), ElementsAre(true, false, true, false));
}

}  // namespace
}  // namespace fp8serve
