"""An open model is tuned as it was trained, and its exports prompt and stop as the run does."""

import json
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import gguf
import jinja2
import pytest
import tokenizers
import torch
import transformers

from common.formats.export import export
from common.formats.weights import load_pretrained
from common.measure.tasks import load_task
from common.support.errors import UserError
from common.text.chat.template import Template, with_template
from common.text.dataset import open_corpus
from common.text.request import DataRequest
from common.text.tokenizer import load_tokenizer
from helpers import BRIEF, TUNED, call, saved
from open_models import save_model, save_tokenizer, write_records

LORA = [*BRIEF, "--init-from", "base", "--lora", 4, "--instructions", "records.json", "--steps", 1]


def test_an_open_qwen3_whose_feed_forward_is_as_wide_as_ours_gets_no_dropout():
    save_model("qwen3", intermediate_size=96)
    assert load_pretrained("base").cfg.hidden_dim is None
    Path("a.txt").write_text("the cat sat on a mat " * 40)
    flags = ["--init-from", "base", "--data", "a.txt", "--context-length", 8, "--steps", 1]
    call(TUNED, *BRIEF, *flags, "--out", "run").ok()
    assert saved("run").cfg.model.drop_rate == 0


def test_documents_and_tasks_begin_with_llamas_start_token():
    theirs = save_tokenizer("words")
    theirs.add_special_tokens({"eos_token": "<|end|>", "bos_token": "<|start|>"})
    theirs.add_tokens(["<|end_of_text|>"], special_tokens=True)
    theirs.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    theirs.save_pretrained("words")
    ours, (cat, dogs) = load_tokenizer("words"), theirs(["the cat", "two dogs"]).input_ids
    write_records("a.json", [{"text": "the cat"}, {"text": "two dogs"}])
    assert open_corpus(DataRequest("a.json"), ours).tokens.tolist() == [*cat, 280, *dogs]
    resumed = open_corpus(DataRequest("a.json", reader=3), ours)
    assert resumed.tokens.tolist() == [*cat[1:], 0, *dogs[1:]]
    question = [{"role": "user", "content": "cat"}]
    assert Template(with_template(ours, "plain")).prompt(question)[0] == cat[0]
    Path("task.jsonl").write_text(json.dumps({"text": "the cat sat"}))
    assert load_task("lambada", "task.jsonl", ours).examples[0].context == cat


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_2s_tokenizer_has_transformers_ids_after_a_special_token(legacy):
    vocab = {name: n for n, name in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], unk_token="<unk>"))
    steps = tokenizers.normalizers
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    Path("words").mkdir()
    backend.save("words/tokenizer.json")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "</s>"}
    Path("words/tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.AutoTokenizer.from_pretrained("words")
    wanted = theirs("a</s>a a", add_special_tokens=False).input_ids
    assert load_tokenizer("words").encode_chat("a</s>a a").tolist() == wanted


def test_a_base_model_stops_at_its_templates_end_token():
    save_tokenizer("words")
    base = load_tokenizer("words")
    assert (base.end_tokens, with_template(base).end_tokens) == ({0}, {0, 2})


def test_an_export_stops_at_an_end_token_that_only_the_tokenizer_names():
    save_model(eos_token_id=5)
    export("base", "hf", Path("hf"))
    assert set(transformers.GenerationConfig.from_pretrained("hf").eos_token_id) == {0, 5}


def as_ollama_renders(modelfile, messages, system=""):
    """The few statements of Go's templates that our Modelfiles use, said in Jinja."""
    same = {
        "if .System": "{% if system %}",
        "range .Messages": "{% for m in messages %}",
        'if eq .Role "user"': "{% if m.role == 'user' %}",
        'else if eq .Role "assistant"': "{% elif m.role == 'assistant' %}",
        "else": "{% else %}",
        "end": "{% endif %}",
        ".System": "{{ system }}",
        ".Content": "{{ m.content }}",
    }
    actions = re.findall(r'{{ ("(?:\\.|[^"])*"|.*?) }}', modelfile.partition("TEMPLATE")[2])
    assert actions.pop() == "end"
    source = "".join(same.get(action, "{{ " + action + " }}") for action in actions)
    return jinja2.Template(source + "{% endfor %}").render(messages=messages, system=system)


def test_every_export_stops_at_the_templates_end_and_keeps_the_system_message():
    from peft import PeftModel

    save_model(eos_token_id=[0, 5, 6, 7], vocab_size=281)
    words = save_tokenizer("base")
    words.add_tokens(["<|tool|>"])
    words.save_pretrained("base")
    write_records()
    call(TUNED, *LORA, "--system", 'Say "hi" {{', "--out", "run").ok()
    names = ("AutoModelForCausalLM", "AutoTokenizer", "GenerationConfig")
    names = {name: getattr(transformers, name) for name in names} | {"PeftModel": PeftModel}
    exec(export("run", "peft", Path("peft")).partition("\n")[2], names)  # the lines that it prints
    assert set(names["model"].generation_config.eos_token_id) == {0, 2, 5, 6, 7}

    modelfile = export("run", "gguf", Path("a.gguf"))
    fields = gguf.GGUFReader("a.gguf").fields
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert fields["tokenizer.ggml.token_type"].contents()[280] == gguf.TokenType.CONTROL
    turns = zip(("user", "assistant", "user"), "QAR", strict=True)
    talk = [{"role": role, "content": content} for role, content in turns]
    render = partial(names["tokenizer"].apply_chat_template, add_generation_prompt=True)
    wanted = render(talk, tokenize=False)
    assert as_ollama_renders(modelfile, talk) == wanted and 'Say "hi" {{' in wanted
    wanted = render([{"role": "system", "content": "S"}, *talk], tokenize=False)
    assert as_ollama_renders(modelfile, talk, system="S") == wanted


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_q8_0_is_llama_cpps_own(family):
    torch.manual_seed(0)
    save_model(family, intermediate_size=64)
    export("base", "gguf", Path("whole.gguf"))
    export("base", "gguf", Path("ours.gguf"), dtype="q8_0")
    whole, ours = (gguf.GGUFReader(f"{name}.gguf").tensors for name in ("whole", "ours"))
    assert sum(t.n_bytes for t in ours) < 0.5 * sum(t.n_bytes for t in whole)
    for small, exact in zip(ours, whole, strict=True):
        error = abs(gguf.dequantize(small.data, small.tensor_type) - exact.data).max()
        assert error <= abs(exact.data).max() / 200
    with pytest.raises(UserError, match="q8_0 with --to gguf"):
        export("base", "hf", Path("hf"), dtype="q8_0")
    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp is not on the PATH. All before it has passed.")
    for command in ("quantize whole.gguf theirs.gguf q8_0 1", "simple -m ours.gguf -n 2 the"):
        subprocess.run(f"llama-{command}".split(), capture_output=True, check=True)
    theirs = {t.name: t.data.tobytes() for t in gguf.GGUFReader("theirs.gguf").tensors}
    assert {t.name: t.data.tobytes() for t in ours} == theirs
