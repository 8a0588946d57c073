#include "engine/families/family.h"

#include <algorithm>

namespace fp8serve {
namespace {

Family BertFamily() {
  Family family;
  family.model_type = "bert";
  family.defaults = R"({"vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12,
    "num_attention_heads": 12, "intermediate_size": 3072, "hidden_act": "gelu",
    "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
    "is_decoder": false, "pad_token_id": 1})";
  family.task_prefixes = {"bert."};
  family.model = {.words = {"embeddings.word_embeddings"},
                  .positions = "embeddings.position_embeddings",
                  .types = "embeddings.token_type_embeddings",
                  .embedding_norm = "embeddings.LayerNorm",
                  .layers = "encoder.layer."};
  family.layer = {.qkv = {"attention.self.query", "attention.self.key", "attention.self.value"},
                  .out = "attention.output.dense",
                  .mlp_norm = "attention.output.LayerNorm",
                  .fc1 = "intermediate.dense",
                  .fc2 = "output.dense",
                  .layer_output_norm = "output.LayerNorm"};
  family.classifier = {PoolMode::kFirst, "pooler.dense", MapFunction::kTanh, "classifier"};
  family.unserved = {"pooler.", "cls.", "lm_head."};
  return family;
}

Family RobertaFamily(const char* model_type, const char* vocabulary) {
  Family family = BertFamily();
  family.model_type = model_type;
  family.defaults.replace(family.defaults.find("30522"), 5, vocabulary);
  family.task_prefixes = {"roberta."};
  family.classifier = {PoolMode::kFirst, "classifier.dense", MapFunction::kTanh,
                       "classifier.out_proj"};
  family.positions_follow_padding = true;
  return family;
}

Family MpnetFamily() {
  Family family = RobertaFamily("mpnet", "30527");
  family.constants = R"({"pad_token_id": 1, "is_decoder": false,
    "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128})";
  family.task_prefixes = {"mpnet."};
  family.model.types = "";
  family.model.relative_bias = "encoder.relative_attention_bias";
  family.layer.qkv = {"attention.attn.q", "attention.attn.k", "attention.attn.v"};
  family.layer.out = "attention.attn.o";
  family.layer.mlp_norm = "attention.LayerNorm";
  return family;
}

Family DistilbertFamily() {
  Family family;
  family.model_type = "distilbert";
  family.keys = {.hidden_size = "dim",
                 .layers = "n_layers",
                 .heads = "n_heads",
                 .ffn_size = "hidden_dim",
                 .activation = "activation"};
  family.defaults = R"({"vocab_size": 30522, "dim": 768, "n_layers": 6, "n_heads": 12,
    "hidden_dim": 3072, "activation": "gelu", "max_position_embeddings": 512})";
  family.constants = R"({"layer_norm_eps": 1e-12})";
  family.task_prefixes = {"distilbert."};
  family.model = {.words = {"embeddings.word_embeddings"},
                  .positions = "embeddings.position_embeddings",
                  .embedding_norm = "embeddings.LayerNorm",
                  .layers = "transformer.layer."};
  family.layer = {.qkv = {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
                  .out = "attention.out_lin",
                  .mlp_norm = "sa_layer_norm",
                  .fc1 = "ffn.lin1",
                  .fc2 = "ffn.lin2",
                  .layer_output_norm = "output_layer_norm"};
  family.classifier = {PoolMode::kFirst, "pre_classifier", MapFunction::kRelu, "classifier"};
  family.unserved = {"vocab_"};
  return family;
}

Family Gpt2Family() {
  Family family;
  family.model_type = "gpt2";
  family.keys = {.hidden_size = "n_embd",
                 .layers = "n_layer",
                 .heads = "n_head",
                 .ffn_size = "n_inner",
                 .activation = "activation_function",
                 .epsilon = "layer_norm_epsilon",
                 .positions = "n_positions"};
  family.defaults = R"({"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12,
    "n_inner": null, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
    "n_positions": 1024, "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false})";
  family.task_prefixes = {"transformer."};
  family.model = {.words = {"wte"}, .positions = "wpe", .layers = "h.", .final_norm = "ln_f"};
  family.layer = {.attention_norm = "ln_1",
                  .qkv = {"attn.c_attn"},
                  .out = "attn.c_proj",
                  .mlp_norm = "ln_2",
                  .fc1 = "mlp.c_fc",
                  .fc2 = "mlp.c_proj"};
  family.classifier = {.pooling = PoolMode::kLast, .output = "score"};
  family.unserved = {"lm_head."};
  family.transposed_weights = true;
  family.types_are_words = true;
  family.causal = true;
  return family;
}

Family T5Family() {
  Family family;
  family.model_type = "t5";
  family.keys = {.hidden_size = "d_model",
                 .layers = "num_layers",
                 .heads = "num_heads",
                 .head_size = "d_kv",
                 .ffn_size = "d_ff",
                 .activation = "feed_forward_proj",
                 .epsilon = "layer_norm_epsilon",
                 .positions = ""};
  family.defaults = R"({"vocab_size": 32128, "d_model": 512, "num_layers": 6, "num_heads": 8,
    "d_kv": 64, "d_ff": 2048, "feed_forward_proj": "relu", "layer_norm_epsilon": 1e-6,
    "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128})";
  family.constants = R"({"scale_attn_weights": false})";
  family.task_prefixes = {"transformer."};
  family.model = {.words = {"shared", "encoder.embed_tokens"},
                  .layers = "encoder.block.",
                  .relative_bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
                  .final_norm = "encoder.final_layer_norm"};
  family.layer = {
      .attention_norm = "layer.0.layer_norm",
      .qkv = {"layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v"},
      .out = "layer.0.SelfAttention.o",
      .mlp_norm = "layer.1.layer_norm",
      .fc1 = "layer.1.DenseReluDense.wi",
      .gated_fc1 = {"layer.1.DenseReluDense.wi_0", "layer.1.DenseReluDense.wi_1"},
      .fc2 = "layer.1.DenseReluDense.wo"};
  family.unserved = {"decoder.", "lm_head.", "encoder.embed_tokens."};
  family.norm = NormKind::kRmsNorm;
  family.biases = Biases::kNone;
  return family;
}

Family LlamaLikeFamily(const char* model_type, const char* defaults) {
  Family family;
  family.model_type = model_type;
  family.keys.head_size = "head_dim";
  family.keys.epsilon = "rms_norm_eps";
  family.defaults = defaults;
  family.task_prefixes = {"model."};
  family.model = {.words = {"embed_tokens"}, .layers = "layers.", .final_norm = "norm"};
  family.layer = {.attention_norm = "input_layernorm",
                  .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                  .out = "self_attn.o_proj",
                  .mlp_norm = "post_attention_layernorm",
                  .gated_fc1 = {"mlp.gate_proj", "mlp.up_proj"},
                  .fc2 = "mlp.down_proj"};
  family.classifier = {.pooling = PoolMode::kLast, .output = "score"};
  family.unserved = {"lm_head."};
  family.norm = NormKind::kRmsNorm;
  family.biases = Biases::kNone;
  family.causal = true;
  family.rotary = true;
  return family;
}

Family LlamaFamily() {
  return LlamaLikeFamily("llama", R"({"vocab_size": 32000, "hidden_size": 4096,
    "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false})");
}

Family MistralFamily() {
  return LlamaLikeFamily("mistral", R"({"vocab_size": 32000, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": null})");
}

Family Qwen2Family() {
  Family family = LlamaLikeFamily("qwen2", R"({"vocab_size": 151936, "hidden_size": 4096,
    "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
    "max_window_layers": 28, "layer_types": null})");
  family.biases = Biases::kQkv;
  return family;
}

Family Qwen3Family() {
  Family family = LlamaLikeFamily("qwen3", R"({"vocab_size": 151936, "hidden_size": 4096,
    "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 32, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768, "attention_bias": false, "use_sliding_window": false,
    "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})");
  family.layer.query_norm = "self_attn.q_norm";
  family.layer.key_norm = "self_attn.k_norm";
  return family;
}

Family Phi3Family() {
  Family family = LlamaLikeFamily("phi3", R"({"vocab_size": 32064, "hidden_size": 3072,
    "intermediate_size": 8192, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 1.0, "sliding_window": null})");
  family.layer.qkv = {"self_attn.qkv_proj"};
  family.layer.gated_fc1 = {"mlp.gate_up_proj"};
  family.auto_map_is_stock = true;
  return family;
}

Family GemmaLikeFamily(const char* model_type, const char* defaults) {
  Family family = LlamaLikeFamily(model_type, defaults);
  family.zero_centered_gamma = true;
  family.scales_embeddings = true;
  return family;
}

Family GemmaFamily() {
  Family family = GemmaLikeFamily("gemma", R"({"vocab_size": 256000, "hidden_size": 3072,
    "intermediate_size": 24576, "num_hidden_layers": 28, "num_attention_heads": 16,
    "num_key_value_heads": 16, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 8192, "attention_bias": false})");
  family.gelu_is_tanh = true;
  return family;
}

Family Gemma2LikeFamily(const char* model_type, const char* defaults) {
  Family family = GemmaLikeFamily(model_type, defaults);
  family.keys.activation = "hidden_activation";
  family.layer.attention_output_norm = "post_attention_layernorm";
  family.layer.mlp_norm = "pre_feedforward_layernorm";
  family.layer.mlp_output_norm = "post_feedforward_layernorm";
  return family;
}

Family Gemma2Family() {
  Family family = Gemma2LikeFamily("gemma2", R"({"vocab_size": 256000, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 8192, "attention_bias": false,
    "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "sliding_window": 4096,
    "layer_types": null})");
  family.constants = R"({"sliding_window_pattern": 2})";
  return family;
}

Family Gemma3Family(const char* model_type, const char* config_section) {
  Family family = Gemma2LikeFamily(model_type, R"({"vocab_size": 262208, "hidden_size": 2304,
    "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "attention_bias": false,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
    "layer_types": null, "use_bidirectional_attention": false, "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0})");
  family.config_section = config_section;
  family.task_prefixes = {"model.language_model.", "language_model.model.", "language_model.",
                          "model."};
  family.layer.query_norm = "self_attn.q_norm";
  family.layer.key_norm = "self_attn.k_norm";
  family.unserved = {"lm_head.", "vision_tower.", "multi_modal_projector."};
  return family;
}

}  // namespace

std::span<const Family> Families() {
  static const std::vector<Family> families = {BertFamily(),
                                               RobertaFamily("roberta", "50265"),
                                               RobertaFamily("xlm-roberta", "30522"),
                                               RobertaFamily("camembert", "30522"),
                                               DistilbertFamily(),
                                               MpnetFamily(),
                                               Gpt2Family(),
                                               LlamaFamily(),
                                               MistralFamily(),
                                               Qwen2Family(),
                                               Qwen3Family(),
                                               Phi3Family(),
                                               GemmaFamily(),
                                               Gemma2Family(),
                                               Gemma3Family("gemma3_text", ""),
                                               Gemma3Family("gemma3", "text_config"),
                                               T5Family()};
  return families;
}

std::string_view WithoutTaskPrefix(const Family& family, std::string_view name) {
  for (const std::string& prefix : family.task_prefixes) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

bool IsUnservedModule(const Family& family, std::string_view name) {
  const std::string module = std::string(WithoutTaskPrefix(family, name)) + ".";
  return std::any_of(family.unserved.begin(), family.unserved.end(),
                     [&](const std::string& start) { return module.starts_with(start); });
}

}  // namespace fp8serve
