#pragma once

#include <array>
#include <cstdint>

namespace fp8serve {

// The numbers are those of fp8serve.proto.
enum class Activation : int32_t {
  kGelu = 1,  // the tanh form
  kGeglu = 2,
  kGlu = 3,
  kSilu = 4,
  kSwiglu = 5,
  kRelu = 6,
  kReglu = 7,
  kQgelu = 8,
  kQgeglu = 9,
  kSrelu = 10,
  kSreglu = 11,
  kClampedSwiglu = 12,
  kGeluErf = 13,
  kGegluErf = 14,
};

// Used by clamped_swiglu alone.
struct ActivationParams {
  float limit = 7.0F;
  float alpha = 1.702F;
  float offset = 1.0F;
};

struct ActivationInfo {
  Activation activation;
  const char* name;
  bool gated;  // fc1 has 2F outputs: the activated half, then the linear half
};

// In the order of the enum.
inline constexpr std::array<ActivationInfo, 14> kActivations = {{
    {Activation::kGelu, "gelu", false},
    {Activation::kGeglu, "geglu", true},
    {Activation::kGlu, "glu", true},
    {Activation::kSilu, "silu", false},
    {Activation::kSwiglu, "swiglu", true},
    {Activation::kRelu, "relu", false},
    {Activation::kReglu, "reglu", true},
    {Activation::kQgelu, "qgelu", false},
    {Activation::kQgeglu, "qgeglu", true},
    {Activation::kSrelu, "srelu", false},
    {Activation::kSreglu, "sreglu", true},
    {Activation::kClampedSwiglu, "clamped_swiglu", true},
    {Activation::kGeluErf, "gelu_erf", false},
    {Activation::kGegluErf, "geglu_erf", true},
}};

constexpr const ActivationInfo& InfoOf(Activation activation) {
  return kActivations[static_cast<int32_t>(activation) - 1];
}

}  // namespace fp8serve
