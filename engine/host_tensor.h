#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fp8serve {

// A small tensor that is wholly in memory.
struct HostTensor {
  std::string name;
  std::string dtype;  // as safetensors spells it: "F32", "BF16", "F8_E4M3", "I64"
  std::vector<int64_t> shape;
  std::string bytes;  // little-endian, row-major
};

}  // namespace fp8serve
