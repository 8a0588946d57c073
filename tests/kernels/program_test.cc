// Operations together: whole blocks, repeated launches and concurrent streams.

#include <future>
#include "tests/kernels/kernel_test.h"

namespace fp8serve::kernel_test {
namespace {

using ProgramTest = DeviceTest;
FP8SERVE_ON_ALL_DEVICES(ProgramTest);

constexpr int64_t kHidden = 256;
constexpr int64_t kIntermediate = 72;
constexpr int64_t kBlockRows = 32;

// To E4M3 and back, with the scale of their amax.
Values SimulateCast(Values x) {
  const double scale = 448 / reference::Amax(x);
  for (double& value : x) value = Round(value * scale, DType::kFp8E4M3) / scale;
  return x;
}

// A LayerNorm-MLP block with GELU as one program, with guarded delayed scaling if `fp8`.
class MlpProgram {
 public:
  MlpProgram(const std::shared_ptr<Device>& device, DType dtype, bool fp8)
      : rig_(device, kBlockRows), input_(rig_.Output(dtype, kHidden)) {
    ScaleSlot* slots = rig_.Put(std::vector<ScaleSlot>(2));
    RowSink sinks[2];
    LinearOp linears[2];
    for (int i = 0; i < 2; ++i) {
      const int64_t inputs = i == 0 ? kHidden : kIntermediate;
      const int64_t outputs = i == 0 ? kIntermediate : kHidden;
      const StoredMatrix weight =
          Store(Random(outputs * inputs, 10 + i, 0.1), inputs, fp8 ? DType::kFp8E4M3 : dtype);
      weights_[i] = weight.values;
      biases_[i] = RandomIn(dtype, outputs, 20 + i, 0.3);
      sinks[i] = fp8 ? RowSink{.quantized = {rig_.Output(DType::kFp8E4M3, inputs), slots + i,
                                             nullptr, inputs},
                               .rule = kGuardedRule}
                     : RowSink{.values = rig_.Output(dtype, inputs)};
      linears[i] = {.input = sinks[i].values,
                    .quantized_input = sinks[i].quantized,
                    .weight = rig_.AddWeight({&weight.host, 1}),
                    .bias = rig_.Parameter(dtype, outputs, biases_[i]),
                    .output = rig_.Output(dtype, outputs)};
    }
    output_ = linears[1].output;
    executable_ = &rig_.Compile(
        {NormalizeOp{.input = input_,
                     .epsilon = 1e-5F,
                     .gamma = rig_.Floats(gamma_),
                     .sink = sinks[0],
                     .faults = kFaults},
         linears[0],
         ActivateOp{.activated = linears[0].output, .sink = sinks[1], .faults = kFaults},
         linears[1], MapOp{.input = output_, .faults = kFaults},
         CommitScalesOp{.slots = slots,
                        .histories = rig_.Floats(Values(2)),
                        .slot_count = 2,
                        .rule = kGuardedRule}});
  }

  Rig& rig() { return rig_; }

  Values Run(const Values& x) {
    rig_.set_live_rows(x.size() / kHidden);
    rig_.Write(input_, x);
    rig_.Launch(*executable_);
    return rig_.Read(output_);
  }

  // In float64; with `cast`, as the first step of the recipe.
  Values Reference(const Values& x, bool cast) const {
    Values y = reference::Normalize(x, kHidden, true, 1e-5, gamma_, {});
    for (int i = 0; i < 2; ++i) {
      y = reference::MultiplyTransposed(cast ? SimulateCast(y) : y, weights_[i],
                                        i == 0 ? kHidden : kIntermediate);
      for (size_t j = 0; j < y.size(); ++j) {
        y[j] += biases_[i][j % biases_[i].size()];
        if (i == 0) y[j] = reference::Activate(Activation::kGelu, y[j], 1);
      }
    }
    return y;
  }

 private:
  Rig rig_;
  Values gamma_ = Random(kHidden, 2, 0.3, 1);
  Values weights_[2];
  Values biases_[2];
  Matrix input_;
  Matrix output_;
  Executable* executable_;
};

TEST_P(ProgramTest, ABlockMeetsItsBoundAtEveryLaunch) {
  for (const DType dtype : kComputeDTypes) {
    MlpProgram block(device(), dtype, /*fp8=*/false);
    for (const int64_t rows : {kBlockRows, int64_t{1}, int64_t{9}}) {
      const Values x = RandomIn(dtype, rows * kHidden, rows);
      EXPECT_LE(reference::RelativeError(block.Run(x), block.Reference(x, false)),
                reference::BlockTolerance(dtype));
      EXPECT_TRUE(block.rig().HasNoFaults());
    }
  }
}

TEST_P(ProgramTest, AnFp8BlockFollowsTheSimulatedRecipe) {
  for (const DType dtype : kComputeDTypes) {
    TRACE_CASE(DTypeName(dtype));
    MlpProgram block(device(), dtype, /*fp8=*/true);
    const Values x = RandomIn(dtype, kBlockRows * kHidden, 1);
    // The weights' codes are the same in both, so this error is the activations' alone.
    const Values exact = block.Reference(x, false);
    const Values simulated = block.Reference(x, true);
    const double own_error = reference::RelativeError(simulated, exact);
    // The guard scales the first step, and the history the second.
    for (int step = 0; step < 2; ++step) {
      const Values y = block.Run(x);
      EXPECT_LE(reference::RelativeError(y, exact),
                1.15 * own_error + reference::BlockTolerance(dtype));
      if (dtype == DType::kFp32) {
        EXPECT_LE(reference::RelativeError(y, simulated), 0.4 * own_error);
      }
    }
  }
}

TEST_P(ProgramTest, AFaultyLaunchLeavesNothingBehind) {
  MlpProgram block(device(), DType::kBf16, /*fp8=*/true);
  const Values x = RandomIn(DType::kBf16, 5 * kHidden, 1);
  const Values first = block.Run(x);
  block.Run(Values(kBlockRows * kHidden, kNan));
  EXPECT_EQ(block.rig().faults(), std::vector<uint32_t>(kBlockRows, kFaults.input));
  EXPECT_EQ(block.Run(x), first);
  EXPECT_TRUE(block.rig().HasNoFaults());
}

TEST_P(ProgramTest, CompilingALargerProgramLeavesEarlierOnesValid) {
  LinearRun small(device(), {.scaling = Scaling::kToken});
  Rig& rig = small.rig();
  Executable& earlier = rig.Compile({small.op()});
  rig.Launch(earlier);
  const HostMatrix wide = Store(Random(300 * 700, 1), 700, DType::kFp8E4M3, {1, 0}).host;
  rig.Run({LinearOp{.input = rig.Input(DType::kFp16, 700, Random(3 * 700, 2)),
                    .weight = rig.AddWeight({&wide, 1}),
                    .output = rig.Output(DType::kFp16, 300)}});
  rig.Write(small.op().output, {});
  rig.Launch(earlier);
  EXPECT_TRUE(rig.Holds(small.op().output, small.expected()));
}

TEST_P(ProgramTest, StreamsRunSideBySide) {
  const auto work = [shared = device()](uint64_t seed) {
    MlpProgram block(shared, DType::kFp32, /*fp8=*/false);
    const Values x = Random(kBlockRows * kHidden, seed);
    const Values expected = block.Reference(x, false);
    double worst = 0;
    for (int i = 0; i < 4; ++i)
      worst = Max(worst, reference::RelativeError(block.Run(x), expected));
    return worst;
  };
  std::future<double> errors[3];
  for (int i = 0; i < 3; ++i) errors[i] = std::async(std::launch::async, work, i);
  for (std::future<double>& error : errors)
    EXPECT_LE(error.get(), reference::BlockTolerance(DType::kFp32));
}

}  // namespace
}  // namespace fp8serve::kernel_test
