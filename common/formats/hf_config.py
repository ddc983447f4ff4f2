"""Hugging Face's config.json, to a ModelConfig and back."""

from typing import Any

from ..config import ModelConfig
from ..qwen3 import NORM_EPS, ROPE_BASE, WIDENING, feed_forward_width
from ..support.errors import UserError
from .torch_file import COPY_AGAIN

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
# Any other value of these would load, and silently compute something else. Ours is the first.
GPT2_SETTINGS: dict[str, tuple] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
LLAMA_SETTINGS: dict[str, tuple] = {
    "hidden_act": ("silu",),
    "rope_type": ("default", "llama3"),
    "layer_types": ("full_attention",),
    "partial_rotary_factor": (1.0,),
    "attention_dropout": (0.0,),
    **dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved"), (False,)),
    **dict.fromkeys(("quantization_config", "dual_chunk_attention_config"), (None,)),
    "use_sliding_window": (False,),
}
# In the order of ModelConfig's fields. transformers may leave out one that is GPT-2's own.
GPT2_SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}
SIZES = "vocab_size max_position_embeddings hidden_size num_attention_heads num_hidden_layers"
STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def hf_config(cfg: ModelConfig) -> dict:
    sizes = cfg.vocab_size, cfg.context_length, cfg.emb_dim, cfg.n_heads, cfg.n_layers
    config: dict = {"model_type": cfg.arch, "tie_word_embeddings": cfg.tie_head}
    if cfg.arch == "gpt2":
        return config | {
            "architectures": ["GPT2LMHeadModel"],
            **dict(zip(GPT2_SIZES, sizes, strict=True)),
            "n_ctx": cfg.context_length,  # llama.cpp's converter reads this older name
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), cfg.drop_rate),
            **{name: values[0] for name, values in GPT2_SETTINGS.items()},
            "activation_function": "gelu" if cfg.exact_gelu else "gelu_new",
        }
    if cfg.rope_stretch:
        stretch = dict(zip(STRETCH, cfg.rope_stretch, strict=True))
        config["rope_scaling"] = {"rope_type": "llama3", **stretch}
    return config | {
        "architectures": [f"{FAMILIES[cfg.arch]}ForCausalLM"],
        **dict(zip(SIZES.split(), sizes, strict=True)),
        "num_key_value_heads": cfg.kv_heads,
        "head_dim": cfg.head_size,
        "intermediate_size": feed_forward_width(cfg),
        "hidden_act": "silu",
        "rms_norm_eps": cfg.norm_eps or NORM_EPS,
        "rope_theta": cfg.rope_base or ROPE_BASE,
    }


def read_config(config: dict, label: str) -> ModelConfig:
    arch, given = config.get("model_type", ""), _supported_settings(config, label)

    def wrong(fault: str) -> UserError:
        return UserError(f"The config of {label} has {fault}. {COPY_AGAIN}")

    def number(name: str, default: float | None = None, kind: str = "whole") -> Any:
        value: Any = given.get(name, default)
        if type(value) not in (int, int if kind == "whole" else float) or not value > 0:
            raise wrong(f"{name}={value!r}, where a {kind} number belongs")
        return value

    def unless(value: Any, ours: float) -> Any:
        return None if value == ours else value

    if arch == "gpt2":
        vocab, context, width, heads, depth = map(number, GPT2_SIZES, GPT2_SIZES.values())
        if width % heads:
            raise wrong(f"a width of {width}, which does not divide into {heads} heads")
        return ModelConfig(
            *(vocab, context, width, heads, depth),
            drop_rate=given.get("resid_pdrop", 0.1),
            qkv_bias=True,
            tie_head=given.get("tie_word_embeddings", True),
            exact_gelu=given.get("activation_function") == "gelu",
        )
    vocab, context, width, heads, depth = map(number, SIZES.split())
    kv_heads = number("num_key_value_heads", heads)
    head_dim = number("head_dim", 128 if arch == "qwen3" else width // heads)
    if heads % kv_heads or head_dim % 2:
        raise wrong(f"{heads} heads of size {head_dim}, with {kv_heads} KV heads")
    stretch = STRETCH if given["rope_type"] == "llama3" else ()
    return ModelConfig(
        *(vocab, context, width, heads, depth),
        qkv_bias=arch == "qwen2",
        tie_head=bool(given.get("tie_word_embeddings")),
        arch=arch,
        n_kv_heads=unless(kv_heads, heads),
        head_dim=unless(head_dim, width / heads),
        hidden_dim=unless(number("intermediate_size"), WIDENING * width),
        norm_eps=unless(number("rms_norm_eps", 1e-6, "positive"), NORM_EPS),
        rope_base=unless(number("rope_theta", 1e4, "positive"), ROPE_BASE),
        rope_stretch=tuple(number(name, None, "positive") for name in stretch) or None,
    )


def _supported_settings(config: dict, label: str) -> dict:
    """Those that have a value, with RoPE's among the others. It refuses a model that we lack."""
    if (arch := config.get("model_type")) not in ("gpt2", *FAMILIES):
        known = "Only GPT-2, Llama, Qwen2 and Qwen3 load"
        raise UserError(f"{label} is another architecture ({arch}). {known}.")
    if any("Classification" in name for name in config.get("architectures") or ()):
        raise UserError(f"{label} is a classifier. Give the language model that it came from.")
    rope = (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    other_layers = set(config.get("layer_types") or ()) - {"full_attention"}
    config = config | rope | {"layer_types": min(other_layers, default=None)}
    given = {name: value for name, value in config.items() if value is not None}
    for name, values in (GPT2_SETTINGS if arch == "gpt2" else LLAMA_SETTINGS).items():
        if name in given and given[name] not in values:
            raise UserError(
                f"{label} is a variant of its architecture, with {name}={str(given[name])[:40]}, "
                "which gptspeed does not implement. Choose a model without that."
            )
    return given
