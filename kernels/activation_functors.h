#pragma once

// The activations' arithmetic, for the one kernel template of each back end. A functor maps
// `activated` and, if kGated, `linear` to a value. It may hide a NaN or Inf, so the kernel checks
// its inputs itself.

#include "kernels/activation.h"
#include "kernels/host_device.h"
#include "kernels/scalar_math.h"

namespace fp8serve {
namespace functors {

struct GeluTanh {
  // 0.5 + 0.5 tanh(u) is sigmoid(2u).
  FP8SERVE_HOST_DEVICE static float Of(float x) {
    return x * Sigmoid(x * (1.59576912F + 0.0713548163F * x * x));
  }
};

struct GeluErf {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return x * NormalCdf(x); }
};

struct QuickGelu {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return x * Sigmoid(1.702F * x); }
};

struct Logistic {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return Sigmoid(x); }
};

struct Silu {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return x * Sigmoid(x); }
};

struct Relu {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return x > 0.0F ? x : 0.0F; }
};

struct SquaredRelu {
  FP8SERVE_HOST_DEVICE static float Of(float x) { return x > 0.0F ? x * x : 0.0F; }
};

template <class Function>
struct Plain {
  static constexpr bool kGated = false;
  FP8SERVE_HOST_DEVICE float operator()(float activated, float /*linear*/) const {
    return Function::Of(activated);
  }
};

template <class Function>
struct Gated {
  static constexpr bool kGated = true;
  FP8SERVE_HOST_DEVICE float operator()(float activated, float linear) const {
    return Function::Of(activated) * linear;
  }
};

struct ClampedSwiglu {
  static constexpr bool kGated = true;
  ActivationParams params;
  FP8SERVE_HOST_DEVICE float operator()(float activated, float linear) const {
    const float gate = Min(activated, params.limit);
    const float clamped = Max(Min(linear, params.limit), -params.limit);
    return gate * Sigmoid(params.alpha * gate) * (clamped + params.offset);
  }
};

}  // namespace functors

// Calls `visitor(functor)`.
template <class Visitor>
void VisitActivation(Activation activation, const ActivationParams& params, Visitor&& visitor) {
  using functors::Gated;
  using functors::Plain;
  switch (activation) {
    case Activation::kGelu:
      return visitor(Plain<functors::GeluTanh>{});
    case Activation::kGeglu:
      return visitor(Gated<functors::GeluTanh>{});
    case Activation::kGlu:
      return visitor(Gated<functors::Logistic>{});
    case Activation::kSilu:
      return visitor(Plain<functors::Silu>{});
    case Activation::kSwiglu:
      return visitor(Gated<functors::Silu>{});
    case Activation::kRelu:
      return visitor(Plain<functors::Relu>{});
    case Activation::kReglu:
      return visitor(Gated<functors::Relu>{});
    case Activation::kQgelu:
      return visitor(Plain<functors::QuickGelu>{});
    case Activation::kQgeglu:
      return visitor(Gated<functors::QuickGelu>{});
    case Activation::kSrelu:
      return visitor(Plain<functors::SquaredRelu>{});
    case Activation::kSreglu:
      return visitor(Gated<functors::SquaredRelu>{});
    case Activation::kClampedSwiglu:
      return visitor(functors::ClampedSwiglu{params});
    case Activation::kGeluErf:
      return visitor(Plain<functors::GeluErf>{});
    case Activation::kGegluErf:
      return visitor(Gated<functors::GeluErf>{});
  }
}

}  // namespace fp8serve
