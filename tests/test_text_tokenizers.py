"""Learnt tokenizers, and those that come in a folder."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from test_text_files import TEXT, write

from common.support.errors import UserError
from common.text import learn, token_cache
from common.text.dataset import open_dataset
from common.text.learn import learn_tokenizer
from common.text.request import DataRequest
from common.text.tokenizer import END_OF_TEXT, Tokenizer, load_tokenizer

WORDS = {
    "english": "the| baker|'s| loaves| rose|,| then| fell| 1904|.\n|  | aaa| banana",
    "chinese": "面包|师傅|今天|烤了|很多|，|。|香|的|\n|三十",
    "hindi": " रोटी| आज| बहुत| अच्छी| है|।| नहीं| क्यों| १२|\n",
}


def prose(language="english", words=3000, seed=0):
    return "".join(random.Random(seed).choices(WORDS[language].split("|"), k=words))


def library_tokenizer(tokenizer):
    merges = [tuple(merge.split(" ")) for merge in tokenizer.merges]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(tokenizer.vocab, merges))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.add_special_tokens([END_OF_TEXT])
    return theirs


@pytest.fixture
def learnt():
    return learn_tokenizer(DataRequest([write("a.txt", prose())]), 290)


@pytest.mark.parametrize("language", WORDS)
def test_a_learnt_tokenizer_gives_the_librarys_ids(language):
    request = DataRequest([write("a.txt", prose(language))])
    ours = learn_tokenizer(request, 900)
    text = prose(language, seed=1) + END_OF_TEXT + TEXT
    ids = ours.encode(text)
    assert ids.tolist() == library_tokenizer(ours).encode(text).ids
    assert ours.decode(ids) == text and len(ids) < len(text.encode()) / 2
    assert ours.byte_lengths[ids].sum() == len(text.encode()) - len(END_OF_TEXT) + 1
    assert learn_tokenizer(request, 900).merges == ours.merges


def test_the_size_counts_the_end_of_text(learnt):
    assert (learnt.name, learnt.vocab_size, learnt.special) == ("bpe-290", 290, {END_OF_TEXT: 289})


@pytest.mark.parametrize(
    "options",
    [{}, {"val_tokens": 400}, {"max_tokens": 3000}, {"max_tokens": 3000, "val_tokens": 99}],
)
def test_only_training_text_is_learnt_from(options, monkeypatch):
    seen, real = [], learn._sample
    monkeypatch.setattr(learn, "_sample", lambda text: seen.append(text) or real(text))
    request = DataRequest([write("a.txt", prose("chinese") + " xylophone" * 300)], **options)
    tokenizer = learn_tokenizer(request, 300)
    train = open_dataset(request, tokenizer, 4, split_by_bytes=True).train
    trained_on = b"".join(map(tokenizer.token_bytes, train.tolist()))
    assert trained_on.startswith(seen[-1]) and len(seen[-1]) > 0.6 * len(trained_on)


def test_a_large_text_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(learn, "SAMPLE_BYTES", 1000)
    monkeypatch.setattr(learn, "STRETCH_BYTES", 100)
    sample = "".join(learn._sample(b"a" * 5000 + b"b" * 5000))
    assert sample == "a" * 500 + "b" * 500


def test_token_files_teach_no_vocabulary():
    np.arange(500, dtype="<u2").tofile("a.bin")
    with pytest.raises(UserError, match=r"a\.bin holds tokens.*source text"):
        learn_tokenizer(DataRequest(["a.bin"]), 300)


def test_added_tokens_are_special(learnt, monkeypatch):
    theirs = library_tokenizer(learnt)
    theirs.add_special_tokens(["[PAD]", "<a b>"])
    write("one/tokenizer.json", theirs.to_str())
    write("two/vocab.json", json.dumps(learnt.vocab | {"[PAD]": 290}))
    write("two/merges.txt", "\n".join(learnt.merges))
    write("two/added_tokens.json", '{"<a b>": 291}')
    monkeypatch.setattr(token_cache, "PIECE_CHARS", 20)
    text = "the[PAD] baker<a b>" * 30
    for ours in map(load_tokenizer, ["one", "two"]):
        stored = Tokenizer(ours.name, ours.vocab, ours.merges)
        assert stored.special == {END_OF_TEXT: 289, "[PAD]": 290, "<a b>": 291}
        ids = np.concatenate(list(token_cache.encode_stream([text], stored)))
        assert ids.tolist() == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("normalizer", tokenizers.normalizers.Lowercase(), "normalizer .Lowercase"),
        ("pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True), "prefix"),
        ("pre_tokenizer", tokenizers.pre_tokenizers.Whitespace(), "pre-tokenizer .Whitespace"),
    ],
)
def test_what_would_give_other_tokens_is_refused_by_name(learnt, part, value, named):
    theirs = library_tokenizer(learnt)
    setattr(theirs, part, value)
    write("t/tokenizer.json", theirs.to_str())
    theirs.model.save("t")  # the two plain files must not hide it
    with pytest.raises(UserError, match=named):
        load_tokenizer("t")


def test_lost_merges_are_not_taken_for_added_tokens(learnt):
    write("t/vocab.json", json.dumps(learnt.vocab))
    write("t/merges.txt", "\n".join(learnt.merges[:-5]))
    with pytest.raises(UserError, match="merges do not match"):
        load_tokenizer(str(Path("t")))
