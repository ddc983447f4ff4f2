"""Learnt tokenizers, and those that come in a folder."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from test_text_files import TEXT, opened, write

from common.support.errors import UserError
from common.text import learn, token_cache
from common.text.dataset import open_dataset
from common.text.learn import learn_tokenizer
from common.text.request import DataRequest
from common.text.tokenizer import END_OF_TEXT, Tokenizer, load_tokenizer

WORDS = {
    "english": "the| baker|'s| loaves| rose|,| then| fell| 1904|.\n|  | aaa| banana",
    "chinese": "面包|师傅|今天|烤了|很多|，|。|香|的|\n|三十",
    "tamil": " ரொட்டி| இன்று| மிகவும்| நல்லது|.| இல்லை| ஏன்|\n",
    "thai": " ขนมปัง| วันนี้| อร่อย| ไม่ใช่| ที่นี่| ๑๒|\n",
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
    assert (
        ids.tolist() == tokenizers.Tokenizer.from_str(json.dumps(ours.definition)).encode(text).ids
    )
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


@pytest.mark.parametrize("language", ["hindi", "tamil", "thai"])
def test_combining_marks_stay_with_their_letters(language):
    ours = learn_tokenizer(DataRequest([write("a.txt", prose(language))]), 900)
    words = [word for word in WORDS[language].split("|") if word[1:2].isalpha()]
    assert [len(ours.encode(word)) for word in words] == [1] * len(words)
    stored = Tokenizer(ours.name, ours.vocab, ours.merges)  # as an earlier checkpoint holds it
    text = "".join(words)
    assert stored.encode(text).tolist() == library_tokenizer(ours).encode(text).ids
    assert stored.fingerprint != ours.fingerprint


def test_a_first_run_does_not_claim_to_reuse_tokens():
    request = DataRequest([write("a.txt", prose())])
    notes = [open_dataset(request, learn_tokenizer(request, 280), 4, True).notes for _ in range(2)]
    assert ["tokens reused from the cache" in each for each in notes] == [False, True]


@pytest.mark.parametrize("size", [65, 70_000])
def test_token_files_of_ones_own_need_only_their_number_of_ids(size):
    ids = np.random.RandomState(0).randint(size, size=3000)
    ids.astype("<u2" if size == 65 else "<u4").tofile("a.bin")
    ours = learn_tokenizer(DataRequest(["a.bin"]), size)
    assert ours.vocab_size == size and np.array_equal(opened("a.bin", tokenizer=ours).tokens, ids)
    assert ours.decode(ours.encode("3 14 15")) == "3 14 15" and ours.token_bytes(14) == b" 14"
    with pytest.raises(UserError, match="knows only ids"):
        opened(write("a.txt", "words"), tokenizer=ours)
    with pytest.raises(UserError, match=r"a\.bin holds tokens.*source text"):
        learn_tokenizer(DataRequest(["a.txt", "a.bin"]), 300)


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
        assert stored.fingerprint == ours.fingerprint
        assert stored.special == {END_OF_TEXT: 289, "[PAD]": 290, "<a b>": 291}
        ids = np.concatenate(list(token_cache.encode_stream([text], stored)))
        assert ids.tolist() == theirs.encode(text).ids


def trained(kind):
    """Tokenizers that tiktoken cannot run, each with </s> as its end token."""
    if kind == "wordpiece":
        theirs = tokenizers.BertWordPieceTokenizer()
    elif kind == "unigram":
        theirs = tokenizers.SentencePieceUnigramTokenizer()
    elif kind == "prepending":
        theirs = tokenizers.SentencePieceBPETokenizer(add_prefix_space=False)
        theirs.normalizer = tokenizers.normalizers.Prepend("▁")
    else:
        theirs = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, unicode_normalizer="nfc")
    special = ["[UNK]", "<unk>", "</s>"]
    options = {"unk_token": "<unk>"} if kind == "unigram" else {}
    theirs.train_from_iterator(
        [prose(words=300)], 300, special_tokens=special, show_progress=False, **options
    )
    return theirs


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "prepending", "nfc"])
def test_any_tokenizer_json_gives_the_librarys_ids(kind, monkeypatch):
    theirs, texts = trained(kind), [prose(words=200, seed=1), "The cafe\u0301 baker."]
    first, second = (theirs.encode(text, add_special_tokens=False).ids for text in texts)
    theirs.enable_truncation(8)  # a setting for batches, which must not cut a document
    write("t/tokenizer.json", theirs.to_str())
    ours = load_tokenizer("t")
    monkeypatch.setattr(token_cache, "PIECE_CHARS", 100)
    tokens = opened(write("a.json", json.dumps(texts)), tokenizer=ours).tokens
    assert tokens.tolist() == [*first, theirs.token_to_id("</s>"), *second]
    words = ours.encode("the baker rose then fell").tolist()
    assert b"".join(map(ours.token_bytes, words)).strip() == b"the baker rose then fell"


def test_a_vocabulary_with_another_end_token_loads():
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator([prose()], 300, special_tokens=["<s>", "</s>"], show_progress=False)
    theirs.save_model(".")
    ours = load_tokenizer(".")
    assert ours.encode(f"{TEXT}{END_OF_TEXT}a").tolist() == theirs.encode(f"{TEXT}</s>a").ids


def test_large_ids_do_not_wrap_around():
    vocab = {f"w{token}": token for token in range(70_000)}
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w0"))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    write("t/tokenizer.json", theirs.to_str())
    ours = load_tokenizer("t")  # it has no end token, so it gets one
    names = write("a.txt", "w1 w65537"), write("b.txt", "w69999")
    for _ in range(2):  # from the cache too
        assert opened(*names, tokenizer=ours).tokens.tolist() == [1, 65_537, 70_000, 69_999]


def test_lost_merges_are_not_taken_for_added_tokens(learnt):
    write("t/vocab.json", json.dumps(learnt.vocab))
    write("t/merges.txt", "\n".join(learnt.merges[:-5]))
    with pytest.raises(UserError, match="merges do not match"):
        load_tokenizer(str(Path("t")))


def test_an_undeclared_end_of_text_token_still_parts_documents(learnt):
    write("t/tokenizer.json", json.dumps(learnt.definition | {"added_tokens": []}))
    assert load_tokenizer("t").encode(END_OF_TEXT).tolist() == [289]
    assert load_tokenizer("t").fingerprint == learnt.fingerprint
