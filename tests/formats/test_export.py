"""A model leaves as it came, and an export harms nothing."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from test_text_files import opened, read, write
from test_text_tokenizers import library_tokenizer, prose
from test_weights import TOKENS, RunsCode, noisy_gpt2, our_logits
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from common.formats.checkpoint import load_checkpoint
from common.formats.export import export
from common.formats.weights import load_pretrained
from common.support.errors import UserError
from common.text.learn import learn_tokenizer
from common.text.request import DataRequest
from helpers import BRIEF, ROOT, SCRIPTS, TUNED, call, saved

OLD_RUN = str(ROOT / "tests/formats/v2/run")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TINY = [*BRIEF, "--context-length", 16, "--batch-size", 2, "--steps", 1]
SHAPE = ["--n-layers", 1, "--emb-dim", 32, "--n-heads", 2]


def gguf_value(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@pytest.mark.parametrize("normalizer", [None, tokenizers.normalizers.NFC()], ids=["plain", "nfc"])
def test_added_words_end_tokens_and_the_chat_template_survive_training(normalizer):
    backend = library_tokenizer(learn_tokenizer(DataRequest([write("a.txt", prose())]), 280))
    backend.normalizer, backend.decoder = normalizer, tokenizers.decoders.ByteLevel()
    before = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
    before.add_tokens(["harbourmaster"])
    before.add_special_tokens({"eos_token": "<|end|>"})
    before.save_pretrained("start")
    noisy_gpt2(vocab_size=282, eos_token_id=[281, 279]).save_pretrained("start")
    call(TUNED, *TINY, "--init-from", "start", "--data", "a.txt", "--out", "run").ok()
    export("run", "hf", Path("hf"))
    after, text = AutoTokenizer.from_pretrained("hf"), "the harbourmaster's cafe\u0301"
    ids = before(f"{text}<|end|>").input_ids
    assert after(f"{text}<|end|>").input_ids == ids
    assert tokenizers.Tokenizer.from_file("hf/tokenizer.json").encode(f"{text}<|end|>").ids == ids
    assert saved("run").tokenizer.encode(f"{text}<|end|>").tolist() == ids
    assert after.decode([280, 281], skip_special_tokens=True) == "harbourmaster"
    assert (after.eos_token, after.chat_template) == ("<|end|>", TEMPLATE)
    assert GenerationConfig.from_pretrained("hf").eos_token_id == [281, 279]
    assert load_pretrained("hf").tokenizer.end_tokens == {279, 281}
    assert load_pretrained("hf").tokenizer.fingerprint == saved("run").tokenizer.fingerprint

    export("run", "gguf", Path("a.gguf"))
    kinds = gguf_value("a.gguf", "tokenizer.ggml.token_type")
    assert kinds[280:] == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    assert gguf_value("a.gguf", "tokenizer.ggml.eos_token_id") == 281
    assert gguf_value("a.gguf", "tokenizer.chat_template") == TEMPLATE


@pytest.fixture(params=["gpt2", "qwen3"])
def learnt_run(request):
    text = "".join(prose(language, 600) for language in ("hindi", "tamil", "thai"))
    flags = ["--data", write("a.txt", text), "--vocab-size", 500, "--out", "run"]
    call(TUNED, *TINY, *SHAPE, *flags, "--arch", request.param).ok()
    return text[::-1][:200] + text[::40] + text[:99] + text[-99:] + " It's 2024!\n\n"


def test_a_learnt_tokenizer_has_the_same_ids_in_transformers(learnt_run):
    export("run", "hf", Path("hf"))
    ids = saved("run").tokenizer.encode(learnt_run).tolist()
    assert AutoTokenizer.from_pretrained("hf")(learnt_run).input_ids == ids
    assert load_pretrained("hf").tokenizer.encode(learnt_run).tolist() == ids
    assert len(tokenizers.Tokenizer.from_file("hf/tokenizer.json").encode(" नहीं").ids) == 1


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on the PATH")
def test_llama_cpp_gives_the_same_ids_and_may_write_past_the_context(learnt_run):
    export("run", "gguf", Path("a.gguf"))
    command = ["llama-tokenize", "-m", "a.gguf", "--ids", "-f", write("b.txt", learnt_run)]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == saved("run").tokenizer.encode(learnt_run).tolist()
    command = ["llama-completion", "-m", "a.gguf", "-p", "Once", "-n", "300", "--ignore-eos"]
    subprocess.run([*command, "-t", "1"], input=b"", capture_output=True, check=True)


def test_a_gguf_has_a_row_for_each_position_that_llama_cpp_uses_and_is_no_model():
    (theirs := noisy_gpt2()).save_pretrained("hf")
    export("hf", "gguf", Path("a.gguf"), tokenizer_name="bytes")
    [rows] = [t.data for t in gguf.GGUFReader("a.gguf").tensors if "position" in t.name]
    assert len(rows) == gguf_value("a.gguf", "gpt2.context_length") == 256
    ours = theirs.transformer.wpe.weight.detach()
    assert np.array_equal(rows[: len(ours)], ours)
    with pytest.raises(UserError, match="is a GGUF file"):
        load_pretrained("a.gguf")


def test_a_checkpoint_of_format_2_keeps_its_tokenizer():
    path = Path(OLD_RUN, "checkpoint.pt")
    contents = torch.load(path, weights_only=True)
    _, vocab, merges = json.loads(contents["tokenizer"])
    ours, text = load_checkpoint(path).tokenizer, prose("hindi", 50) + prose(words=50)
    assert contents["format_version"] == 2 and (ours.vocab, ours.merges) == (vocab, merges)
    assert ours.encode(text).tolist() == library_tokenizer(ours).encode(text).ids


def test_token_files_of_ones_own_train_and_sample():
    np.random.RandomState(0).randint(300, size=2000).astype("<u2").tofile("a.bin")
    flags = ["--data", "a.bin", "--vocab-size", 300, "--sample-tokens", 2, "--out", "run"]
    call(TUNED, *TINY, *SHAPE, *flags).ok()
    flags = ["--model", "run", "--prompt", "7 8", "--max-new-tokens", 3]
    words = call(SCRIPTS / "sample.py", *flags).ok().out.split()
    assert len(words) == 5 and all(0 <= int(word) < 300 for word in words)
    with pytest.raises(UserError, match="Use --to hf"):
        export("run", "gguf", Path("a.gguf"))


def test_an_export_never_replaces_its_source():
    shutil.copytree(OLD_RUN, "run")
    export("run", "hf", Path("hf"))
    files = {file: file.read_bytes() for file in Path().glob("*/*.*")}
    for model, to, out in [
        ("hf", "hf", "run/../hf"),
        ("hf/model.safetensors", "hf", "hf"),
        ("hf", "gguf", "hf/model.safetensors"),
        ("run", "book", "run/checkpoint.pt"),
        ("run/best.pt", "book", "run/best.pt"),
    ]:
        with pytest.raises(UserError, match="its own source"):
            export(model, to, Path(out), overwrite=True)
    assert files == {file: file.read_bytes() for file in Path().glob("*/*.*")}


def test_an_export_into_a_mount_point_leaves_no_stale_tokenizer_files(monkeypatch):
    def within_one_disk(source, target, replace=os.replace):
        if Path("mount").resolve() not in Path(source).resolve().parents:
            raise OSError(18, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(Path, "replace", within_one_disk)
    write("mount/added_tokens.json", '{"stale": 999}')
    write("mount/notes.txt", "mine")
    export(OLD_RUN, "hf", Path("mount"), overwrite=True)
    assert len(AutoTokenizer.from_pretrained("mount")) == saved(OLD_RUN).tokenizer.vocab_size
    assert Path("mount/notes.txt").exists() and not list(Path().rglob("*partial*"))


def test_our_own_output_is_never_data():
    write("a.txt", "Mine.")
    opened("a.txt")  # fills the cache, which lies in this folder
    shutil.copytree(OLD_RUN, "any/name")
    shutil.copy(Path(OLD_RUN, "metrics.jsonl"), ".")  # as --out . leaves it
    write("summary.json", '{"verdict": "It has learnt well."}')
    write("cache/downloads/book.txt", "Another run's text.")
    write("any/name/b.txt", "Also mine.")
    export(OLD_RUN, "hf", Path("any/export"))

    assert read(".") == read("**/*.txt") == "Mine.<EOT>Also mine."


def test_weights_load_beside_other_objects_and_no_stored_code_runs():
    class Touches:
        def __reduce__(self):
            return shutil.copy, ("a.pt", "code-ran")

    theirs = noisy_gpt2()
    beside = {"args": argparse.Namespace(out=Path("x")), "loss": np.float64(2), "hook": Touches()}
    torch.save({"model": theirs.state_dict()} | beside, "a.pt")
    torch.testing.assert_close(our_logits("a.pt", 2, "bytes"), theirs(TOKENS).logits)
    for whole in (theirs, RunsCode()):
        torch.save(whole, "b.pt")
        with pytest.raises(UserError, match="run their code"):
            load_pretrained("b.pt", 2, "bytes")
    assert not Path("code-ran").exists()
