"""Tuning goes on from an adapter, ours or PEFT's, and can use tokens that the base never learnt."""

import shutil
from pathlib import Path

import pytest
import torch

import gptspeed
from common.formats.export import export
from common.formats.weights import load_pretrained
from common.support.errors import UserError
from helpers import BRIEF, TUNED, call, saved
from open_models import reference, save_model, save_tokenizer, write_records

TOKENS = torch.arange(12)[None]
TUNE = [TUNED, *BRIEF, "--instructions", "records.json"]


def assert_logits(model, wanted, tokens=TOKENS):
    ours = gptspeed.load(model, device="cpu").module(tokens)
    torch.testing.assert_close(ours, wanted, atol=2e-4, rtol=0)


def in_peft(folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(reference("base"), folder)


def save_adapter(family, **settings):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 2, "lora_alpha": 3, "init_lora_weights": False} | settings
    model = get_peft_model(save_model(family), LoraConfig(**settings)).eval()
    model.save_pretrained("theirs")
    return model(TOKENS).logits


@pytest.mark.parametrize(
    ("family", "settings", "rank"),
    [
        ("gpt2", {"fan_in_fan_out": True}, 2),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "trainable_token_indices": [3]}, 4),
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}, 6),
    ],
)
def test_tuning_goes_on_from_pefts_adapter_as_one_adapter_on_its_base(family, settings, rank):
    logits = save_adapter(family, **settings)
    assert_logits("theirs", logits)
    write_records()
    command = [*TUNE, "--init-from", "theirs", "--lora", 2, "--out", "run", "--resume"]
    out = call(*command, "--steps", 1, "--lr", 1e-12).ok().out
    assert (f"need rank {rank}" in " ".join(out.split())) == (rank > 2)
    assert_logits("run", logits)
    call(*command, "--steps", 3, "--lr", 0.01).ok()
    shutil.rmtree("theirs")
    export("run", "peft", Path("ours"))
    tuned = in_peft("ours")(TOKENS).logits
    assert not torch.allclose(tuned, logits, atol=0.01)
    assert_logits("run", tuned)
    assert load_pretrained("ours").cfg.lora_rank == rank


def test_tuning_goes_on_from_our_own_adapters_at_a_higher_rank():
    save_model()
    write_records()
    call(*TUNE, "--init-from", "base", "--lora", 2, "--steps", 2, "--lr", 0.1, "--out", "a").ok()
    logits = gptspeed.load("a", device="cpu").module(TOKENS)
    call(*TUNE, "--init-from", "a", "--lora", 3, "--steps", 1, "--lr", 1e-12, "--out", "b").ok()
    shutil.rmtree("a")
    assert_logits("b", logits)
    assert saved("b").weights["trf_blocks.0.att.qkv.lora_b"][:, 2].any()  # the new rank learns


@pytest.mark.parametrize("odd", [{"use_dora": True}, {"modules_to_save": ["norm"]}])
def test_an_adapter_that_is_not_plain_lora_is_refused_by_name(odd):
    save_adapter("llama", target_modules=["q_proj"], **odd)
    with pytest.raises(UserError, match=r"with (use_dora|.*norm).*merge_and_unload"):
        load_pretrained("theirs")


def test_an_adapters_missing_or_wrong_base_is_named():
    save_adapter("llama", target_modules=["q_proj"])
    save_model(hidden_size=16)
    with pytest.raises(UserError, match="does not fit its base"):
        load_pretrained("theirs")
    shutil.rmtree("base")
    Path("base").symlink_to("theirs")
    with pytest.raises(UserError, match="only LoRA adapters"):
        load_pretrained("theirs")


@pytest.mark.parametrize("family", ["llama", "qwen3"])  # with a tied head, and without
def test_tokens_that_the_base_never_learnt_are_written_and_stop_the_model(family):
    torch.manual_seed(0)
    model, words = save_model(family, vocab_size=282), save_tokenizer("base")
    for table in (model.get_input_embeddings(), model.lm_head):  # <|end|> and two new words
        table.weight.data[[2, 280, 281]] = table.weight.data[1].clone()
    words.add_tokens(["<odd>", "<even>"])
    model.save_pretrained("base")
    words.save_pretrained("base")
    answers = {"cat": "<odd>", "two dogs": "<even>"}
    write_records(rows=[{"prompt": q, "completion": a} for q, a in answers.items()] * 3)
    flags = ["--init-from", "base", "--lora", 8, "--steps", 40, "--lr", 0.01, "--out", "run"]
    assert "never trained on" in call(*TUNE, *flags).ok().out
    ours = gptspeed.load("run", device="cpu")
    assert {question: ours.chat(question) for question in answers} == answers
    ours.export("peft", "ours")
    tokens = torch.tensor([[1, 2, 280, 281, 7]])
    for name in ("run", "ours"):
        assert_logits(name, in_peft("ours")(tokens).logits, tokens)
