// Operands that do not fit together get an error, and nothing runs on them.

#include "tests/kernels/kernel_test.h"
#include "tests/support/status_matchers.h"

namespace fp8serve::kernel_test {
namespace {

using RefusalTest = DeviceTest;
FP8SERVE_ON_ALL_DEVICES(RefusalTest);

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

absl::Status CompileStatus(Rig& rig, const Op& op) {
  return rig.stream()
      .Compile({rig.rows(), rig.Put(std::vector<RowReport>(rig.rows())), {op}})
      .status();
}

TEST_P(RefusalTest, WeightsThatContradictThemselves) {
  const Values values = Random(4 * 48, 1);
  const HostMatrix good = Store(values, 48, DType::kFp8E4M3, {2, 32}).host;
  const auto create = [](const std::vector<HostMatrix>& parts) {
    return device()->CreateWeight(parts);
  };
  EXPECT_OK(create({good, good}));
  EXPECT_TRUE(FailsWith(create({}), kInvalid));
  for (const StoredMatrix& other :
       {Store(values, 48, DType::kFp8E5M2, {2, 32}), Store(values, 64, DType::kFp8E4M3, {2, 32}),
        Store(values, 48, DType::kFp8E4M3, {2, 16})}) {
    EXPECT_TRUE(FailsWith(create({good, other.host}), kInvalid, {"parts"}));
  }
  HostMatrix bad = good;
  bad.data.pop_back();
  EXPECT_TRUE(FailsWith(create({bad}), kInvalid, {"data"}));
  bad = good;
  bad.scales.pop_back();
  EXPECT_TRUE(FailsWith(create({bad}), kInvalid, {"scales"}));
  EXPECT_TRUE(
      FailsWith(create({Store(values, 48, DType::kFp8E4M3, {2, 24}).host}), kInvalid, {"blocks"}));
}

TEST_P(RefusalTest, LinearOperandsThatDoNotFitTheWeight) {
  LinearRun run(device(), {.scaling = Scaling::kTensor});
  Rig& rig = run.rig();
  LinearOp op = run.op();
  op.input = rig.Output(DType::kFp32, 24);
  EXPECT_TRUE(FailsWith(CompileStatus(rig, op), kInvalid, {"exactly one input"}));
  op = run.op();
  op.output = rig.Output(DType::kFp32, 20);
  EXPECT_TRUE(FailsWith(CompileStatus(rig, op), kInvalid, {"[19, 24]", "20"}));
  op = run.op();
  const HostMatrix floats = Store(Random(19 * 24, 1), 24, DType::kBf16).host;
  op.weight = rig.AddWeight({&floats, 1});
  EXPECT_TRUE(FailsWith(CompileStatus(rig, op), kInvalid, {"FP8 weight"}));
  EXPECT_TRUE(run.IsRight());
}

TEST_P(RefusalTest, HeadsThatAttentionCannotTake) {
  AttendRun wide(device(), {.head_size = kMaxHeadSize + 1});
  EXPECT_TRUE(FailsWith(CompileStatus(wide.rig(), wide.op()), kInvalid, {"256", "257"}));
  AttendRun uneven(device(), {.heads = 3, .kv_heads = 2});
  EXPECT_TRUE(FailsWith(CompileStatus(uneven.rig(), uneven.op()), kInvalid, {"3 query heads"}));
}

TEST_P(RefusalTest, ALaunchOfNoRowsOrTooMany) {
  LinearRun run(device(), {});
  Executable& executable = run.rig().Compile({run.op()});
  EXPECT_TRUE(FailsWith(executable.Launch(0), kInvalid));
  EXPECT_TRUE(FailsWith(executable.Launch(run.rig().rows() + 1), kInvalid));
}

}  // namespace
}  // namespace fp8serve::kernel_test
