#pragma once

#include <optional>
#include <string>

namespace fp8serve {

struct SlotSpec {
  std::string name;
  std::optional<float> input_scale;  // the checkpoint's; it dequantises
};

}  // namespace fp8serve
