#pragma once

// The model families: for each, what transformers calls its tensors and config keys, and which of
// the one transformer layer's options it takes. An empty name stands for a part that it lacks.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/ops.h"

namespace fp8serve {

// Modules, relative to a layer. See LayerSpec for the norms' places.
struct LayerNames {
  std::string attention_norm;
  std::vector<std::string> qkv;  // three, or one that is fused
  std::string query_norm;
  std::string key_norm;
  std::string out;
  std::string attention_output_norm;
  std::string mlp_norm;
  std::string fc1;                     // of an MLP with no gate
  std::vector<std::string> gated_fc1;  // the activated half and the linear one, or both fused
  std::string fc2;
  std::string mlp_output_norm;
  std::string layer_output_norm;
};

// Modules, relative to the task prefix.
struct ModelNames {
  std::vector<std::string> words;  // tied copies, of which one is enough
  std::string positions;
  std::string types;
  std::string embedding_norm;
  std::string layers;  // the layer's number follows
  std::string relative_bias;
  std::string final_norm;
};

// Of a ForSequenceClassification model.
struct ClassifierNames {
  PoolMode pooling = PoolMode::kFirst;
  std::string hidden;  // [H, H], with or without the task prefix; a head with one has biases
  MapFunction function = MapFunction::kIdentity;
  std::string output;
};

struct ConfigKeys {
  std::string hidden_size = "hidden_size";
  std::string layers = "num_hidden_layers";
  std::string heads = "num_attention_heads";
  std::string head_size;  // none, or null in the config: hidden_size / heads
  std::string ffn_size = "intermediate_size";
  std::string activation = "hidden_act";
  std::string epsilon = "layer_norm_eps";
  std::string positions = "max_position_embeddings";
};

enum class Biases { kNone, kAll, kQkv };

struct Family {
  std::string model_type;
  std::string config_section;  // where a multimodal config keeps the text model's keys
  ConfigKeys keys;
  // JSON with transformers' default for each key that the family reads. A key that is not listed
  // has no effect, there or here.
  std::string defaults;
  // JSON with the values that transformers fixes in code, whatever the config says.
  std::string constants = "{}";

  std::vector<std::string> task_prefixes;  // the longest first
  ModelNames model;
  LayerNames layer;
  ClassifierNames classifier;
  std::vector<std::string> unserved;  // starts of modules that no output here depends on

  NormKind norm = NormKind::kLayerNorm;
  bool zero_centered_gamma = false;
  Biases biases = Biases::kAll;     // unless attention_bias or mlp_bias is read
  bool transposed_weights = false;  // Conv1D
  bool types_are_words = false;     // transformers looks token types up in the word table
  bool causal = false;
  bool rotary = false;
  bool positions_follow_padding = false;
  bool scales_embeddings = false;  // by sqrt(H)
  bool gelu_is_tanh = false;
  bool auto_map_is_stock = false;  // its checkpoints carry a copy of transformers' own code
};

std::span<const Family> Families();

std::string_view WithoutTaskPrefix(const Family& family, std::string_view name);

bool IsUnservedModule(const Family& family, std::string_view name);

}  // namespace fp8serve
