"""One GGUF file, for llama.cpp and the programs built on it. Its converter refuses a tokenizer
that it has not met, so we write the file ourselves, in fp32."""

from pathlib import Path

from ..config import ModelConfig
from ..model import State
from ..qwen3 import NORM_EPS, ROPE_BASE, WIDENING
from ..support.errors import UserError
from ..text.tokenizer import Tokenizer
from .hf_format import with_qkv_biases
from .hf_qwen3 import rename, split_qkv

NAMES = {  # ours: llama.cpp's
    "tok_emb": "token_embd",
    "pos_emb": "position_embd",
    "final_norm": "output_norm",
    "out_head": "output",
    "norm1": "attn_norm",
    "norm2": "ffn_norm",
    "att.out_proj": "attn_output",
    "ff.layers.0": "ffn_up",
    "ff.layers.2": "ffn_down",
    **{f"att.{part}": f"attn_{part}" for part in ("qkv", "q", "k", "v", "q_norm", "k_norm")},
    **{f"ff.{part}": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def write_gguf(path: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer) -> None:
    import gguf

    # llama.cpp wants at least one merge. Nothing makes the second part of this one.
    merges = tokenizer.merges or ["a aa"]
    writer = gguf.GGUFWriter(path, cfg.arch)
    writer.add_context_length(cfg.context_length)
    writer.add_embedding_length(cfg.emb_dim)
    writer.add_block_count(cfg.n_layers)
    writer.add_head_count(cfg.n_heads)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    if cfg.arch == "qwen3":
        writer.add_feed_forward_length(WIDENING * cfg.emb_dim)
        writer.add_head_count_kv(cfg.n_heads)
        writer.add_layer_norm_rms_eps(NORM_EPS)
        writer.add_rope_freq_base(ROPE_BASE)
        weights = split_qkv(weights)
    else:
        writer.add_feed_forward_length(4 * cfg.emb_dim)
        writer.add_layer_norm_eps(1e-5)
        weights = with_qkv_biases(cfg, weights)

    tokens = sorted(tokenizer.vocab, key=tokenizer.vocab.__getitem__)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # without this it loads, and cuts the text differently
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if t in tokenizer.special else kinds.NORMAL for t in tokens]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokenizer.end_of_text)
    writer.add_eos_token_id(tokenizer.end_of_text)
    writer.add_add_bos_token(False)

    for name, tensor in rename(weights, NAMES, "trf_blocks", "blk").items():
        if not (cfg.tie_head and name == "output.weight"):
            writer.add_tensor(name, tensor.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:
        raise UserError(f"Could not write {path}: {error}. Free some space.") from None
    finally:
        writer.close()
