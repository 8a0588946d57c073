#include "tests/kernels/plain_cast.h"

#include <utility>

namespace fp8serve::kernel_test {

PlainCast::PlainCast(std::shared_ptr<Device> device, DType dtype, int64_t columns, const Values& x,
                     const SinkSpec& spec)
    : x_(Round(x, dtype)), rig_(std::move(device), x.size() / columns), out_(rig_, columns, spec) {
  rig_.Run({MapOp{.input = rig_.Input(dtype, columns, x), .sink = out_.sink(), .faults = kFaults}});
}

}  // namespace fp8serve::kernel_test
