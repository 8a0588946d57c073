#include "engine/runtime/fingerprint.h"

#include <xxhash.h>

#include "absl/strings/str_format.h"

namespace fp8serve {

std::string ModelFingerprint(const ModelSpec& spec, uint64_t stored_values_hash) {
  std::string settings = spec.model_type;
  for (const LayerSpec& layer : spec.layers) {
    const ActivationParams& params = layer.mlp.activation_params;
    absl::StrAppendFormat(&settings, "|%s %g %g %g %d %g %d", InfoOf(layer.mlp.activation).name,
                          params.limit, params.alpha, params.offset,
                          static_cast<int>(layer.mlp_norm.kind), layer.mlp_norm.epsilon,
                          layer.residual);
    if (!layer.attention) continue;
    const AttentionSpec& attention = *layer.attention;
    absl::StrAppendFormat(&settings, " %d %d %g %g %d %d", attention.heads, attention.kv_heads,
                          attention.score_scale, attention.soft_cap, attention.causal,
                          attention.window);
  }
  return absl::StrFormat(
      "%016x", XXH3_64bits_withSeed(settings.data(), settings.size(), stored_values_hash));
}

}  // namespace fp8serve
