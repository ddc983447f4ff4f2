"""One GGUF file, for llama.cpp and the programs built on it. Its converter refuses a tokenizer
that it has not met, so we write the file ourselves."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..config import ModelConfig
from ..model import State
from ..qwen3 import NORM_EPS, ROPE_BASE, feed_forward_width, rope_angles
from ..support.errors import UserError, explained
from ..text.chat.messages import Unusable
from ..text.chat.template import MARK, Template
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_json import library_tokenizer, normalizers_of, splitting_of
from .hf_names import hf_name, split_qkv, with_qkv_biases

CONTEXT_MULTIPLE = 256


def write_gguf(
    path: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer, dtype: str = "fp32"
) -> None:
    """In q8_0, each 32 weights of a row are bytes, times one fp16 scale."""
    import gguf

    if dtype == "q8_0" and cfg.emb_dim % 32:
        raise UserError(f"q8_0 needs a width that 32 divides, not {cfg.emb_dim}. Use fp32.")
    writer = gguf.GGUFWriter(path, cfg.arch)
    _add_tokenizer(writer, tokenizer)
    # llama.cpp rounds the context up, and aborts if GPT-2 then has no row for a position.
    spare = -cfg.context_length % CONTEXT_MULTIPLE if cfg.arch == "gpt2" else 0
    writer.add_context_length(cfg.context_length + spare)
    writer.add_embedding_length(cfg.emb_dim)
    writer.add_block_count(cfg.n_layers)
    writer.add_head_count(cfg.n_heads)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if dtype == "q8_0" else "ALL_F32"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if cfg.arch != "gpt2":
        writer.add_feed_forward_length(feed_forward_width(cfg))
        writer.add_head_count_kv(cfg.kv_heads)
        writer.add_key_length(cfg.head_size)
        writer.add_value_length(cfg.head_size)
        writer.add_layer_norm_rms_eps(cfg.norm_eps or NORM_EPS)
        writer.add_rope_freq_base(cfg.rope_base or ROPE_BASE)
        weights = _for_its_rope(writer, cfg, split_qkv(cfg, weights))
    else:
        writer.add_feed_forward_length(4 * cfg.emb_dim)
        writer.add_layer_norm_eps(1e-5)
        weights = with_qkv_biases(cfg, weights)
        positions = weights["pos_emb.weight"]
        weights["pos_emb.weight"] = torch.cat([positions, positions[-1].expand(spare, -1)])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[cfg.arch.upper()], cfg.n_layers)
    for ours, tensor in weights.items():
        if cfg.tie_head and ours == "out_head.weight":
            continue
        name = str(names.get_name(hf_name(cfg, ours), try_suffixes=(".weight", ".bias")))
        is_matrix = tensor.ndim == 2 and name != "position_embd.weight"  # as llama.cpp chooses
        if dtype == "q8_0" and is_matrix and tensor.shape[1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.numpy())
    with explained(f"Could not write {path}", "Free some space.", OSError), closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _for_its_rope(writer: Any, cfg: ModelConfig, weights: State) -> State:
    if cfg.rope_stretch and cfg.arch != "llama":
        raise UserError("llama.cpp stretches RoPE as Llama 3 does only in a Llama. Use --to hf.")
    if cfg.rope_stretch:  # it wants the number by which each pair's speed is divided
        plain, stretched = (
            rope_angles(1, 1, cfg.head_size, torch.device("cpu"), each)[0]
            for each in (replace(cfg, rope_stretch=None), cfg)
        )
        writer.add_tensor("rope_freqs.weight", (plain / stretched).numpy())
    for name in weights if cfg.arch == "llama" else ():
        if name.endswith((".q.weight", ".k.weight")):  # in a Llama, it turns neighbouring features
            halves = weights[name].unflatten(0, (-1, 2, cfg.head_size // 2))
            weights[name] = halves.transpose(1, 2).flatten(0, 2)
    return weights


def _add_tokenizer(writer: Any, tokenizer: Tokenizer) -> None:
    from gguf import TokenType

    splitting = splitting_of(tokenizer.definition)
    # llama.cpp normalises nothing. NFC may pass, because nearly all text is in that form already.
    if not splitting or normalizers_of(tokenizer.definition) - {"NFC"}:
        raise UserError(
            f"The tokenizer {tokenizer.name} cuts text in a way that gptspeed cannot describe to "
            "llama.cpp, which would then give the model other ids. Use --to hf."
        )
    kinds = dict.fromkeys(tokenizer.spellings, TokenType.NORMAL)
    kinds |= dict.fromkeys(tokenizer.added.values(), TokenType.USER_DEFINED)
    marks = [n for name, n in tokenizer.added.items() if name[:2] + name[-2:] == "<||>"]
    kinds |= dict.fromkeys([*tokenizer.special.values(), *marks], TokenType.CONTROL)
    ids = range(tokenizer.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)  # without this it loads, and cuts the text differently
    writer.add_token_list([tokenizer.spellings.get(token, f"[PAD{token}]") for token in ids])
    writer.add_token_types([kinds.get(token, TokenType.UNUSED) for token in ids])
    # llama.cpp wants at least one merge. Nothing makes the second part of this one.
    writer.add_token_merges(tokenizer.merges or ["a aa"])

    # It has three places for tokens that end a text, and the first is for the chat template's.
    ends = [tokenizer.role_id("eos"), *sorted(tokenizer.end_tokens)]
    if template := tokenizer.config.get("chat_template"):
        writer.add_chat_template(template)
        with suppress(UserError):  # a template that we cannot run is still exported
            ends.insert(0, Template(tokenizer).end_token)
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(places, dict.fromkeys(ends), strict=False):
        add(token)
    writer.add_bos_token_id(start := tokenizer.role_id("bos"))
    writer.add_add_bos_token(library_tokenizer(tokenizer.definition).encode("a").ids[0] == start)


def ollama_modelfile(path: Path, tokenizer: Tokenizer) -> str:
    """Ollama swaps a chat template for the nearest that it knows, which loses a default system
    message. So find the text that ours puts around each message, and say that in Ollama's form."""
    template = Template(tokenizer)
    start = "".join(tokenizer.spellings[token] for token in tokenizer.start_tokens)  # it adds this

    def around(*roles: str) -> list[str]:
        text = template.render([{"role": role, "content": MARK} for role in roles], to_answer=True)
        parts = text.removeprefix(start).split(MARK)
        if len(parts) != len(roles) + 1:
            raise Unusable("the chat template repeats or omits a message")
        return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in parts]

    opening, _, after_answer, after_question = around("user", "assistant", "user")
    with suppress(Unusable):  # some templates have no place for a system message
        own = "{{ .System }}".join(around("system", "user")[:2])
        opening = "{{ if .System }}" + own + "{{ else }}" + opening + "{{ end }}"
    turns = '{{ if eq .Role "user" }}{{ .Content }}' + after_question
    turns += '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_answer + "{{ end }}"
    whole = opening + "{{ range .Messages }}" + turns + "{{ end }}"
    return f'FROM "{path.resolve()}"\nTEMPLATE """{whole}"""'
