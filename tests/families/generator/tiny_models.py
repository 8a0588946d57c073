"""Tiny random models, saved and read back by transformers."""

import json
import zlib
from dataclasses import dataclass, field, replace

import torch
import transformers
from reference import PAD_ID, VOCABULARY, in_float64

HIDDEN = 24
FFN = 40
# Far above the usual values, so that reading the wrong one shows.
EPSILON = 0.01


@dataclass
class Tiny:
    model_class: str
    config: dict
    # Within a layer: the norm that feeds the MLP, and the MLP's last matrix.
    mlp: tuple = ("post_attention_layernorm", "mlp.down_proj")
    dtype: torch.dtype = torch.bfloat16
    # Keys written over the saved config.json, for older spellings. None removes a key.
    rewritten: dict = field(default_factory=dict)

    def but(self, model_class=None, rewritten=None, **config):
        return replace(
            self,
            model_class=model_class or self.model_class,
            config=self.config | config,
            rewritten=rewritten or {},
        )


def randomise(model):
    """Seeded by name, so models that differ only in their config get the same weights."""
    for name, parameter in model.named_parameters():
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(parameter.shape, generator=random)
        if parameter.ndim == 1:
            initial = parameter.data if name.endswith("weight") else 0
            values = initial + 0.3 * values
        elif "relative_attention_bias" not in name:
            values /= parameter.shape[-1] ** 0.5
        parameter.data.copy_(values)


def rewrite_json(path, changes):
    content = json.loads(path.read_text()) | changes
    kept = {key: value for key, value in content.items() if changes.get(key, 0) is not None}
    path.write_text(json.dumps(kept, indent=2) + "\n")


def build(tiny):
    model_class = getattr(transformers, tiny.model_class)
    model = model_class(model_class.config_class(**json.loads(json.dumps(tiny.config))))
    randomise(model)
    # Not model.to(), which would round RoPE's frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(tiny.dtype)
    return model.eval()


def read_back(tiny, folder):
    model_class = getattr(transformers, tiny.model_class)
    model = model_class.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
    return in_float64(model)


def save(tiny, folder):
    """Returns the model that transformers makes of the saved files."""
    build(tiny).save_pretrained(folder)
    rewrite_json(folder / "config.json", tiny.rewritten)
    return read_back(tiny, folder)


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD_ID, "bos_token_id": 0, "eos_token_id": 2}
SIZES = TOKENS | {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}

BERT = Tiny(
    "BertForSequenceClassification",
    SIZES | {"layer_norm_eps": EPSILON, "num_labels": 3},
    ("attention.output.LayerNorm", "output.dense"),
)
ROBERTA = BERT.but("RobertaForSequenceClassification", type_vocab_size=1, num_labels=1)
MPNET = replace(
    BERT.but("MPNetForSequenceClassification"), mlp=("attention.LayerNorm", "output.dense")
)
DISTILBERT = Tiny(
    "DistilBertForSequenceClassification",
    TOKENS
    | {
        "dim": HIDDEN,
        "hidden_dim": FFN,
        "n_layers": 2,
        "n_heads": 3,
        "max_position_embeddings": 16,
    },
    ("sa_layer_norm", "ffn.lin2"),
)
GPT2 = Tiny(
    "GPT2ForSequenceClassification",
    TOKENS
    | {"n_embd": HIDDEN, "n_inner": FFN, "n_layer": 2, "n_head": 2, "n_positions": 16}
    | {"layer_norm_epsilon": EPSILON},
    ("ln_2", "mlp.c_proj"),
    torch.float16,
)
T5 = Tiny(
    "T5EncoderModel",
    TOKENS
    | {"d_model": HIDDEN, "d_ff": FFN, "d_kv": 4, "num_layers": 2, "num_heads": 3}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}
    | {"layer_norm_epsilon": EPSILON},
    ("layer.1.layer_norm", "layer.1.DenseReluDense.wo"),
)


def rope(kind="default", **parameters):
    return {"rope_type": kind, "rope_theta": 50.0, **parameters}


def old_rope(kind, key="rope_type", **parameters):
    return {"rope_parameters": None, "rope_theta": 50.0, "rope_scaling": {key: kind, **parameters}}


DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": EPSILON}
LLAMA = Tiny("LlamaForCausalLM", DECODER | {"rope_parameters": rope()})
LONG_LLAMA = LLAMA.but(max_position_embeddings=128)
LLAMA3 = {
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
PHI3 = LLAMA.but("Phi3ForCausalLM", original_max_position_embeddings=16, sliding_window=5)
GEMMA2 = Tiny(
    "Gemma2ForSequenceClassification",
    LLAMA.config | {"sliding_window": 3, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0},
    ("pre_feedforward_layernorm", "mlp.down_proj"),
)
GEMMA3 = GEMMA2.but(
    "Gemma3ForCausalLM",
    attn_logit_softcapping=None,
    layer_types=["full_attention", "sliding_attention"],
    rope_parameters={
        "full_attention": rope("linear", factor=2.0),
        "sliding_attention": rope(rope_theta=7.0),
    },
)
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}

# These get every check.
FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": LLAMA.but("MistralForCausalLM", sliding_window=3),
    "qwen2": LLAMA.but(
        "Qwen2ForSequenceClassification",
        use_sliding_window=True,
        sliding_window=4,
        max_window_layers=1,
    ),
    "qwen3": LLAMA.but("Qwen3Model", num_key_value_heads=1),
    "phi3": PHI3,
    "gemma": LLAMA.but("GemmaForCausalLM"),
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "t5": T5.but(feed_forward_proj="gated-gelu"),
    "xlm_roberta": ROBERTA.but("XLMRobertaForSequenceClassification"),
}

# These differ from one of the above in a setting or a spelling.
VARIANTS = {
    "camembert": ROBERTA.but("CamembertForSequenceClassification"),
    "bert_masked_lm": BERT.but("BertForMaskedLM", num_hidden_layers=1, hidden_act="relu"),
    "gpt2_scaled_by_depth": GPT2.but(
        scale_attn_by_inverse_layer_idx=True, activation_function="quick_gelu"
    ),
    "t5_with_decoder": T5.but("T5ForConditionalGeneration", num_layers=1),
    "llama_biases": LLAMA.but(attention_bias=True, mlp_bias=True, num_hidden_layers=1),
    "llama_bidirectional": LLAMA.but(rewritten={"is_causal": False}),
    "rope_old": LLAMA.but(rewritten={"rope_parameters": None, "rope_theta": 20.0}),
    "rope_linear": LLAMA.but(rope_parameters=rope("linear", factor=3.0)),
    "rope_linear_old": LLAMA.but(rewritten=old_rope("linear", key="type", factor=3.0)),
    "rope_llama3": LONG_LLAMA.but(rope_parameters=rope("llama3", **LLAMA3)),
    "rope_llama3_old": LONG_LLAMA.but(rewritten=old_rope("llama3", **LLAMA3)),
    "rope_yarn": LONG_LLAMA.but(
        rope_parameters=rope(
            "yarn", **YARN, beta_fast=2.0, truncate=False, mscale=2.0, mscale_all_dim=0.5
        )
    ),
    "rope_yarn_old": LONG_LLAMA.but(rewritten=old_rope("yarn", key="type", **YARN)),
    "phi3_longrope": PHI3.but(
        max_position_embeddings=64,
        num_attention_heads=3,
        num_key_value_heads=1,
        rope_parameters=rope(
            "longrope", partial_rotary_factor=0.5, short_factor=[1.2, 2.0], long_factor=[3.0, 9.0]
        ),
    ),
    "qwen2_window_off": FAMILIES["qwen2"].but(
        rewritten={"use_sliding_window": False, "layer_types": None}
    ),
    "gemma2_old": GEMMA2.but(rewritten={"layer_types": None}),
    "gemma3_old": GEMMA3.but(
        rewritten=old_rope("linear", factor=2.0)
        | {"rope_local_base_freq": 7.0, "layer_types": None, "sliding_window_pattern": 2}
    ),
    "gemma3_bidirectional": GEMMA3.but(
        rewritten={"use_bidirectional_attention": True, "sliding_window": 6}
    ),
    "gemma3_multimodal": Tiny(
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3.config, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
}
