#include "tests/kernels/attend_run.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"

namespace fp8serve::kernel_test {

AttendRun::AttendRun(std::shared_ptr<Device> device, const AttendCase& test_case)
    : inputs_{.tokens = PackSequences(test_case.lengths, test_case.holes)},
      rig_(std::move(device), inputs_.tokens.size()) {
  const AttendCase& c = test_case;
  const auto operand = [&](const Values& given, int64_t heads, uint64_t seed, Values& values) {
    const int64_t columns = heads * c.head_size;
    values = Round(given.empty() ? Random(rig_.live_rows() * columns, seed) : given, c.dtype);
    return rig_.Slice(c.dtype, columns, c.offset, values);
  };
  if (c.bias_reach >= 0) inputs_.bias = Random(c.heads * (2 * c.bias_reach + 1), 4, 2);
  op_ = {.tokens = rig_.Tokens(inputs_.tokens),
         .query = operand(c.query, c.heads, 1, inputs_.query),
         .key = operand(c.key, c.kv_heads, 2, inputs_.key),
         .value = operand(c.value, c.kv_heads, 3, inputs_.value),
         .heads = c.heads,
         .kv_heads = c.kv_heads,
         .head_size = c.head_size,
         .score_scale = c.sharpness / std::sqrt(static_cast<float>(c.head_size)),
         .soft_cap = c.soft_cap,
         .causal = c.causal,
         .window = c.window,
         .relative_bias = rig_.Floats(inputs_.bias),
         .bias_reach = Max(c.bias_reach, 0),
         .output = rig_.Output(c.dtype, c.heads * c.head_size),
         .faults = kFaults};
}

Values AttendRun::Output() {
  rig_.Run({op_});
  return rig_.Read(op_.output);
}

testing::AssertionResult AttendRun::IsRight() {
  rig_.Run({op_});
  testing::AssertionResult verdict = rig_.HasNoFaults();
  if (verdict) verdict = rig_.Holds(op_.output, ExpectAttend(op_, inputs_));
  return verdict << absl::StrFormat(
             "\n%d rows, %d heads of %d on %d, scale %g, cap %g, causal %d, window %d, bias of %d",
             rig_.live_rows(), op_.heads, op_.head_size, op_.kv_heads, op_.score_scale,
             op_.soft_cap, op_.causal, op_.window, inputs_.bias.size());
}

}  // namespace fp8serve::kernel_test
