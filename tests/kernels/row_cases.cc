#include "tests/kernels/row_cases.h"

#include <gtest/gtest.h>

#include "absl/strings/str_format.h"

namespace fp8serve::kernel_test {

void ForEachRowCase(const std::shared_ptr<Device>& device,
                    const std::function<void(const RowCase&)>& body) {
  Chooser choose;
  for (const DType dtype : kComputeDTypes) {
    for (const Shape& shape : kRowShapes) {
      SCOPED_TRACE(absl::StrFormat("%s, %d of %d rows, %d columns", DTypeName(dtype),
                                   shape.live_rows, shape.rows, shape.columns));
      for (const SinkSpec& spec : AllSinks(dtype)) {
        Rig rig(device, shape.live_rows, shape.rows);
        body({rig, CheckedSink(rig, shape.columns, spec), dtype, shape.columns, choose});
        if (testing::Test::HasFailure()) return;
      }
    }
  }
}

}  // namespace fp8serve::kernel_test
