"""Weights in and out, against the book's package and transformers."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from llms_from_scratch import ch04
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, pipeline

from common.commands.inference import open_model
from common.data import TrainingData
from common.formats.book_format import book_config
from common.formats.metrics import read_summary
from common.formats.weights import load_pretrained
from common.support.errors import UserError
from helpers import (
    BRIEF,
    CPU,
    ORIG,
    QUICK,
    SCRIPTS,
    SMALL,
    TUNED,
    call,
    losses,
    on_cpu,
    write_story,
)

CONVERT = SCRIPTS / "convert.py"
TOKENS = torch.arange(32).view(2, 16) * 8


def book_model(kind=ch04.GPTModel, **changes):
    model = kind(book_config(replace(SMALL, **changes)))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def our_logits(model, n_heads=None, tokenizer=None):
    return open_model(str(model), on_cpu("fp32"), CPU, n_heads, tokenizer)[0](TOKENS)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_chapter_4_files(prefix, with_optimizer):
    model = book_model(qkv_bias=with_optimizer)
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    both = {"model_state_dict": state, "optimizer_state_dict": {"state": {}}}
    torch.save(both if with_optimizer else state, "model.pth")
    torch.testing.assert_close(our_logits("model.pth", 2, "bytes"), model(TOKENS))


def test_the_speed_scripts_files_are_padded_and_bf16():
    model = book_model(ch04.GPTModelFast, vocab_size=50304).bfloat16()
    torch.save(model.state_dict(), "model.pth")
    torch.testing.assert_close(our_logits("model.pth", 2), model.float()(TOKENS)[..., :50257])


def test_heads_are_inferred_only_at_gpt2s_widths():
    torch.save(book_model(emb_dim=768, n_layers=1).state_dict(), "wide.pth")
    assert load_pretrained("wide.pth", None, "bytes").cfg.n_heads == 12
    torch.save(book_model().state_dict(), "narrow.pth")
    with pytest.raises(UserError, match="--n-heads"):
        load_pretrained("narrow.pth", None, "bytes")


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("code-ran"),)


def test_other_files_are_refused_by_name():
    state = book_model().state_dict()
    files = {
        "classifier": state
        | {"out_head.weight": torch.ones(2, 32), "out_head.bias": torch.ones(2)},
        "LoRA": state | {"trf_blocks.0.att.W_query.lora.A": torch.ones(32, 4)},
        "another architecture": torch.nn.Linear(2, 2).state_dict(),
        "lacks final_norm.bias": {k: v for k, v in state.items() if k != "final_norm.shift"},
        "run their code": RunsCode(),
        "Wrong tokenizer": book_model(vocab_size=1000).state_dict(),
    }
    for cause, contents in files.items():
        torch.save(contents, "m.pth")
        with pytest.raises(UserError, match=cause):
            load_pretrained("m.pth", 2, "bytes")
    assert not Path("code-ran").exists()
    Path("m.pth").write_bytes(Path("m.pth").read_bytes()[:5000])
    for model, cause in (("m.pth", "truncated"), ("none.pth", "no such file"), (".", "neither")):
        with pytest.raises(UserError, match=cause):
            load_pretrained(model)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba"}, "another architecture"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function=relu"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "classifier"),
    ],
)
def test_other_hugging_face_folders_are_refused(config, cause):
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=cause):
        load_pretrained(".")


@pytest.mark.parametrize("tied", [True, False])
def test_a_sharded_hugging_face_folder_there_and_back(tied):
    shape = {"vocab_size": 257, "n_positions": 16, "n_embd": 32, "n_head": 2, "n_layer": 2}
    theirs = GPT2LMHeadModel(GPT2Config(**shape, tie_word_embeddings=tied)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained("hf", max_shard_size="50KB")
    expected = theirs(TOKENS).logits
    torch.testing.assert_close(our_logits("hf", tokenizer="bytes"), expected)
    flags = ["--init-from", "hf", "--tokenizer", "bytes", "--dry-run", "--lr", 1e-12]
    call(TUNED, *BRIEF, *flags, "--out", "run").ok()
    call(CONVERT, "--model", "run", "--to", "hf", "--out", "back").ok()
    back = AutoModelForCausalLM.from_pretrained("back")
    torch.testing.assert_close(back(TOKENS).logits, expected)
    assert (back.lm_head.weight is back.transformer.wte.weight) == tied


@pytest.mark.slow
def test_a_run_opens_in_transformers_and_in_the_books_model():
    call(TUNED, *QUICK, "--steps", 3, "--out", "run").ok()
    expected = our_logits("run")
    call(CONVERT, "--model", "run", "--to", "hf", "--out", "hf").ok()
    generator = pipeline("text-generation", model="hf", device="cpu")
    torch.testing.assert_close(generator.model(TOKENS).logits, expected)
    assert generator.tokenizer("Hi é")["input_ids"] == list("Hi é".encode())
    theirs = generator("Hi", max_new_tokens=8, do_sample=False)[0]["generated_text"]
    flags = ["--model", "hf", "--prompt", "Hi", "--max-new-tokens", 8, "--temperature", 0]
    assert call(SCRIPTS / "sample.py", *flags).ok().out == theirs + "\n"

    printed = call(CONVERT, "--model", "hf", "--to", "book", "--out", "model.pth").ok().out
    book = ch04.GPTModel(ast.literal_eval(re.search(r"\{.*\}", printed)[0]))
    book.load_state_dict(torch.load("model.pth", weights_only=True), strict=True)
    torch.testing.assert_close(book(TOKENS), expected)
    torch.testing.assert_close(our_logits("model.pth", 4, "bytes"), expected)
    for kind, out in (("hf", "hf"), ("book", "model.pth")):
        call(CONVERT, "--model", "run", "--to", kind, "--out", out).refused("already exists")
        call(CONVERT, "--model", "run", "--to", kind, "--out", out, "--overwrite").ok()
    call(SCRIPTS / "sample.py", "--model", "run", "--tokenizer", "gpt2").refused("Wrong tokenizer")


@pytest.mark.parametrize("script", [[ORIG], [TUNED, "--recipe", "book"]], ids=["00", "01"])
def test_ten_steps_match_the_books_model_under_plain_adamw(script, monkeypatch):
    book, batches, micro_batches = book_model(), {}, TrainingData.micro_batches
    torch.save(book.state_dict(), "start.pth")
    monkeypatch.setattr(
        TrainingData,
        "micro_batches",
        lambda d, step: batches.setdefault(step, micro_batches(d, step)),
    )
    flags = ["--init-from", "start.pth", "--n-heads", 2, "--dropout", 0, "--steps", 10]
    call(*script, *QUICK, *flags, "--out", "run").ok()
    optimizer, expected = torch.optim.AdamW(book.parameters(), lr=5e-4, weight_decay=0.1), []
    for step in range(1, 11):
        [(inputs, targets)] = batches[step]
        loss = F.cross_entropy(book(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses("run") == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(our_logits("run"), book(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_real_gpt2_matches_transformers():
    theirs = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    ours, tokenizer = open_model("gpt2", on_cpu("fp32"), CPU)
    text = Path(write_story(words=60)).read_text()
    ids = torch.tensor([tokenizer.encode(text).tolist()])
    with torch.no_grad():
        expected = theirs(ids, labels=ids)
        # The logits are near 100, and oneDNN adds in another order than transformers does.
        torch.testing.assert_close(ours(ids), expected.logits, atol=1e-3, rtol=2e-5)
    assert ours.out_head.weight is ours.tok_emb.weight
    score = call(SCRIPTS / "evaluate.py", "--model", "gpt2", "--data", "story.txt", "--json").ok()
    assert json.loads(score.out)["loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
    prompt = "Every effort moves you"
    flags = ["--model", "gpt2", "--prompt", prompt, "--max-new-tokens", 16, "--temperature", 0]
    continuation = " forward.\n\nThe first step is to understand the importance of your work."
    assert call(SCRIPTS / "sample.py", *flags).ok().out == prompt + continuation + "\n"


@pytest.mark.slow
def test_fine_tuning_gpt2_lowers_the_validation_loss():
    flags = ["--init-from", "gpt2", "--data", write_story(), "--context-length", 16, "--steps", 3]
    call(TUNED, *BRIEF, *flags, "--out", "run", "--no-save").ok()  # a checkpoint takes 1.5 GB
    before, after = losses("run", "val_loss")
    assert after < before - 0.1
    assert read_summary(Path("run"))["settings"]["model"]["context_length"] == 1024


def noisy_gpt2(**options):
    shape = {"vocab_size": 257, "n_positions": 16, "n_embd": 32, "n_head": 2, "n_layer": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape | options)).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("bias", [True, False])
def test_a_nanogpt_checkpoint(bias):
    """transformers with the exact GELU computes what nanoGPT does, from transposed matrices."""
    theirs, state = noisy_gpt2(vocab_size=320, activation_function="gelu"), {}
    for name, tensor in theirs.state_dict().items():
        if name.endswith("bias") and not bias:
            tensor.zero_()
        else:
            state[f"_orig_mod.{name}"] = tensor.T if ".h." in name and tensor.ndim == 2 else tensor
    torch.save(
        {"model": state, "model_args": {"n_head": 2, "bias": bias}, "iter_num": 9}, "ckpt.pt"
    )
    expected = theirs(TOKENS).logits[..., :257]
    torch.testing.assert_close(our_logits("ckpt.pt", tokenizer="bytes"), expected)
    flags = ["--model", "ckpt.pt", "--tokenizer", "bytes"]
    call(CONVERT, *flags, "--to", "hf", "--out", "hf").ok()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("hf")(TOKENS).logits, expected)
    call(CONVERT, *flags, "--to", "book", "--out", "x.pth").refused("exact GELU")


def test_a_bare_gpt2_state_dict():
    theirs = noisy_gpt2()
    for state in (theirs.state_dict(), theirs.transformer.state_dict()):
        torch.save(state, "state.pt")
        torch.testing.assert_close(our_logits("state.pt", 2, "bytes"), theirs(TOKENS).logits)


@pytest.mark.slow
def test_a_model_with_an_added_token_there_and_back():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    noisy_gpt2(vocab_size=len(tokenizer)).save_pretrained("padded")
    tokenizer.save_pretrained("padded")
    call(CONVERT, "--model", "padded", "--to", "hf", "--out", "back").ok()
    ids = tokenizer("a [PAD] b").input_ids
    assert 50257 in ids and AutoTokenizer.from_pretrained("back")("a [PAD] b").input_ids == ids
    assert load_pretrained("back").tokenizer.encode("a [PAD] b").tolist() == ids


def test_a_pointer_or_an_impossible_config_is_named():
    noisy_gpt2().save_pretrained("hf")
    Path("hf/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(UserError, match="git lfs pull"):
        load_pretrained("hf")
    for heads, cause in ((3, "does not divide into 3 heads"), ("two", "whole number")):
        Path("hf/config.json").write_text(
            json.dumps({"model_type": "gpt2", "n_embd": 32, "n_head": heads})
        )
        with pytest.raises(UserError, match=cause):
            load_pretrained("hf")


def test_what_convert_prints_works_for_a_tied_model_of_ones_own_shape():
    call(
        TUNED,
        *QUICK,
        "--n-layers",
        1,
        "--emb-dim",
        24,
        "--n-heads",
        3,
        "--tie-head",
        "--steps",
        2,
        "--out",
        "run",
    ).ok()
    Path("hf.gptspeed-partial").mkdir()  # as a killed export leaves it
    line = call(CONVERT, "--model", "run", "--to", "hf", "--out", "hf").ok().out.splitlines()[-1]
    assert eval(line, {"pipeline": pipeline})[0]["generated_text"].startswith("Once")
    assert json.loads(Path("hf/config.json").read_text())["n_ctx"] == 16
    assert len({file.stat().st_mode for file in Path("hf").iterdir()}) == 1
    assert not list(Path().glob("*partial*"))
    printed = call(CONVERT, "--model", "run", "--to", "book", "--out", "model.pth").ok().out
    exec(printed.partition("\n")[2], names := {"GPTModel": ch04.GPTModel, "torch": torch})
    torch.testing.assert_close(names["model"](TOKENS), our_logits("run"))
