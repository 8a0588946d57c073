"""Fixtures that sentence-transformers and PEFT write. Each function returns its results."""

import json
import tempfile
from pathlib import Path

import peft
import reference
import tiny_models
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tiny_models import HIDDEN

ENCODER = tiny_models.BERT.but("BertModel", num_hidden_layers=1)
POOLING_FLAGS = [
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
]


def save_sentence_model(folder, stages):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    tiny_models.randomise(torch.nn.Sequential(*stages))
    with tempfile.TemporaryDirectory() as base:
        tiny_models.save(ENCODER, Path(base))
        tokenizer.save_pretrained(base)
        model = SentenceTransformer(modules=[Transformer(base), *stages], device="cpu")
        model.save(str(folder), create_model_card=False)


def sentence_results(folder):
    model = SentenceTransformer(str(folder), device="cpu").double().eval()
    results = reference.whole_model_results(tiny_models.read_back(ENCODER, folder))
    embedding = model(reference.make_inputs(model[0].auto_model))["sentence_embedding"]
    return results | {"embedding": embedding}


def sentence_dense(folder):
    plain = Dense(7, 5, bias=False, activation_function=torch.nn.Identity())
    save_sentence_model(folder, [Pooling(HIDDEN, "mean"), Dense(HIDDEN, 7), plain, Normalize()])
    return sentence_results(folder)


def sentence_modes(folder):
    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
    save_sentence_model(folder, [Pooling(HIDDEN, modes)])
    return sentence_results(folder)


def sentence_old(folder):
    """Rewritten as versions up to 5.3 saved it."""
    save_sentence_model(folder, [Pooling(HIDDEN, "mean"), Normalize()])
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2) + "\n")
    pooling = {f"pooling_mode_{flag}": True for flag in sorted(POOLING_FLAGS)}
    pooling["word_embedding_dimension"] = HIDDEN
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling, indent=2) + "\n")
    (folder / "2_Normalize/config.json").unlink()
    return sentence_results(folder)


def lora(folder, family, **settings):
    """An adapter named "tuned" for the fixture `family`, which must exist."""
    model = tiny_models.read_back(tiny_models.FAMILIES[family], folder.parent / family)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    random = torch.Generator().manual_seed(2)
    for name, parameter in tuned.named_parameters():
        if "lora_" in name:
            parameter.data = (0.15 * torch.randn(parameter.shape, generator=random)).bfloat16()
    tuned.save_pretrained(folder)
    tiny_models.rewrite_json(folder / "adapter_config.json", {"base_model_name_or_path": family})
    options = {"path": f"../{family}", "adapters": {"tuned": "."}}
    (folder / "fp8serve.json").write_text(json.dumps(options) + "\n")
    tuned.double()
    return reference.whole_model_results(model) | reference.fp8_results(model)


FIXTURES = {
    "sentence_dense": sentence_dense,
    "sentence_modes": sentence_modes,
    "sentence_old": sentence_old,
    "lora_llama": lambda folder: lora(
        folder,
        "llama",
        r=3,
        lora_alpha=6,
        target_modules=["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
        rank_pattern={"v_proj": 2, r"layers\.1\.mlp\.up_proj": 5},
        alpha_pattern={"down_proj": 2},
    ),
    "lora_gpt2": lambda folder: lora(
        folder,
        "gpt2",
        r=4,
        lora_alpha=3,
        use_rslora=True,
        fan_in_fan_out=True,
        target_modules=["c_attn", "c_proj", "c_fc"],
    ),
    "lora_bert": lambda folder: lora(
        folder, "bert", r=2, lora_alpha=4, target_modules=["key", "dense"]
    ),
}
