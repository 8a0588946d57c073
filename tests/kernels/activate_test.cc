#include "tests/kernels/kernel_test.h"

namespace fp8serve::kernel_test {
namespace {

using ActivateTest = DeviceTest;
FP8SERVE_ON_ALL_DEVICES(ActivateTest);

// Every activation in every dtype, with FP32 results so that no rounding hides a difference.
void CheckAllActivations(const std::shared_ptr<Device>& device, const Values& points,
                         const ActivationParams& params = {}) {
  const int64_t columns = points.size();
  for (const DType dtype : kComputeDTypes) {
    const Values x = Round(points, dtype);
    const Values gate = RandomIn(dtype, columns, 1, 5);
    for (const ActivationInfo& info : kActivations) {
      TRACE_CASE(info.name << " of " << DTypeName(dtype));
      Rig rig(device, 1);
      const CheckedSink out(rig, columns, {.values = DType::kFp32});
      const ActivateOp op = {.activated = rig.Input(dtype, columns, x),
                             .linear = info.gated ? rig.Input(dtype, columns, gate) : Matrix{},
                             .activation = info.activation,
                             .params = params,
                             .sink = out.sink(),
                             .faults = kFaults};
      rig.Run({op});
      EXPECT_TRUE(out.Holds(ExpectActivate(op, x, info.gated ? gate : Values{})));
    }
  }
}

Values EvenlySpaced(double reach, int steps_each_way) {
  Values points;
  for (int i = -steps_each_way; i <= steps_each_way; ++i)
    points.push_back(reach * i / steps_each_way);
  return points;
}

TEST_P(ActivateTest, EachFollowsItsOwnCurve) {
  CheckAllActivations(device(), EvenlySpaced(12, 250));
}

TEST_P(ActivateTest, StaysFiniteWhereExponentialsOverflow) {
  Values points = EvenlySpaced(120, 60);
  points.insert(points.end(), {-60000, -3000, -1e-7, 1e-7, 3000, 60000});
  CheckAllActivations(device(), points);
}

TEST_P(ActivateTest, OnlyClampedSwigluReadsTheParameters) {
  CheckAllActivations(device(), EvenlySpaced(6, 20),
                      {.limit = 2.5F, .alpha = 0.8F, .offset = -0.25F});
}

TEST_P(ActivateTest, GivesKnownValues) {
  // At activated = 2 and linear = -3, from Phi(2) = 0.97724987, tanh(1.8811884) = 0.95459769,
  // sigmoid(2) = 0.88079708 and sigmoid(3.404) = 0.96782931. In the order of kActivations.
  const Values known = {1.95459769, -5.86379308, -2.64239123, 1.76159416,  -5.28478247,
                        2,          -6,          1.93565862,  -5.80697587, 4,
                        -12,        -3.87131725, 1.95449974,  -5.86349921};
  ASSERT_EQ(known.size(), kActivations.size());
  for (size_t i = 0; i < known.size(); ++i) {
    TRACE_CASE(kActivations[i].name);
    Rig rig(device(), 1);
    const CheckedSink out(rig, 1, {.values = DType::kFp32});
    rig.Run(
        {ActivateOp{.activated = rig.Input(DType::kFp32, 1, {2}),
                    .linear = kActivations[i].gated ? rig.Input(DType::kFp32, 1, {-3}) : Matrix{},
                    .activation = kActivations[i].activation,
                    .sink = out.sink(),
                    .faults = kFaults}});
    EXPECT_TRUE(out.Holds(Within({known[i]}, 3e-6)));
  }
}

TEST_P(ActivateTest, MatchesTheReferenceAtEverySizeSinkAndAlignment) {
  ForEachRowCase(device(), [](const RowCase& c) {
    const ActivationInfo& info = kActivations[c.choose.Below(kActivations.size())];
    constexpr int64_t kOffsets[] = {0, 0, 16, 3, 4};
    const int64_t first_offset = kOffsets[c.choose.Below(5)];
    const int64_t second_offset = kOffsets[c.choose.Below(5)];
    TRACE_CASE(info.name << " of slices at " << first_offset << " and " << second_offset);
    const Values x = c.RandomRows(1, 2);
    const Values gate = info.gated ? c.RandomRows(2, 2) : Values{};
    const ActivateOp op = {
        .activated = c.rig.Slice(c.dtype, c.columns, first_offset, x),
        .linear = info.gated ? c.rig.Slice(c.dtype, c.columns, second_offset, gate) : Matrix{},
        .activation = info.activation,
        .sink = c.out.sink(),
        .faults = kFaults};
    c.rig.Run({op});
    EXPECT_TRUE(c.out.Holds(ExpectActivate(op, x, gate)));
  });
}

}  // namespace
}  // namespace fp8serve::kernel_test
