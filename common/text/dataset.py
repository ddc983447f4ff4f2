"""From a request to the tokens that train and those that validate."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from ..support.errors import UserError
from .corpus import Source, builtin_text, split_sources
from .documents import Tally
from .first_release import first_release_corpus
from .request import DataRequest
from .token_cache import Corpus, cached_tokens, tokenising_bar
from .token_files import check_ids, find_shard, holds_tokens
from .tokenizer import Tokenizer
from .tokens import Shard, TokenChain, Tokens, digest, sample, share_found_in
from .volume import training_bytes
from .wording import printable, some_of

__all__ = ["Corpus", "Dataset", "Tokens", "open_corpus", "open_dataset", "training_bytes"]

IN_MEMORY_TOKENS = 2**23
FINGERPRINT_WINDOWS = 1024

# Learning a tokenizer opens the corpus. The run takes that one, whose notes say what was new.
opened_ahead: WeakKeyDictionary[Tokenizer, tuple[DataRequest, Corpus]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Dataset:
    corpus: Corpus
    train: Tokens
    validation: Tokens
    fingerprint: str
    notes: list[str]

    def sequences(self, context_length: int) -> int:
        """In one epoch."""
        return (len(self.train) - 1) // context_length

    def lengths(self, context_length: int) -> tuple[float, int]:
        """The tokens in an average sequence, and in the longest."""
        return context_length, context_length

    @property
    def scored_share(self) -> float:
        """Of the tokens, those that the loss covers."""
        return 1.0


def open_dataset(
    request: DataRequest, tokenizer: Tokenizer, context_length: int, split_by_bytes: bool = False
) -> Dataset:
    """Training gets at least one window. Validation may be shorter than one."""
    val_sources = split_sources(replace(request, data=()) if request.reader == 1 else request)[1]
    opened_for, corpus = opened_ahead.pop(tokenizer, (None, None))
    if corpus is None or opened_for != request:
        corpus = open_corpus(request, tokenizer)
    tokens, notes = corpus.tokens, list(corpus.notes)
    boundary = training_length(tokens, request, tokenizer, split_by_bytes)
    needed = context_length + 1
    if not request.val_data:
        needed = (
            needed + request.val_tokens if request.val_tokens else max(-(-needed * 10 // 9), 11)
        )
    if len(tokens) < needed:
        held = f" with --val-tokens {request.val_tokens}" if request.val_tokens else ""
        more = "Raise --max-tokens" if len(tokens) == request.max_tokens else "Add text"
        raise UserError(
            f"{corpus.label} is too short: found {len(tokens):,} tokens, and context length "
            f"{context_length:,}{held} needs {needed:,}. {more} or lower --context-length."
        )
    if request.val_data:
        apart = replace(request, data=request.val_data, max_tokens=request.val_tokens)
        other = _read_sources(val_sources, apart, tokenizer)
        _refuse_unused_field(request, corpus, other)
        if len(other.tokens) < 2:
            raise UserError(f"{other.label} is too short: validation needs 2 tokens. Add text.")
        notes += [f"validation: {note}" for note in other.notes]
        both = dict.fromkeys(name for key, name in other.files.items() if key in corpus.files)
        if both:
            notes.append(
                f"warning: {some_of(list(both))} is in both --data and --val-data, so the "
                "validation loss will flatter the model"
            )
        else:
            notes += _overlap_notes(tokens, other.tokens, tokenizer)
        fingerprint = _combined(corpus.fingerprint, other.fingerprint)
        return Dataset(corpus, tokens, other.tokens, fingerprint, notes)
    boundary = min(max(boundary, context_length + 1), len(tokens) - 2)
    if isinstance(tokens, np.ndarray):  # a larger corpus is not read ahead of the run
        notes += _overlap_notes(tokens[:boundary], tokens[boundary:], tokenizer)
    is_usual = boundary == len(tokens) * 9 // 10 or request.reader == 1
    fingerprint = corpus.fingerprint if is_usual else _combined(corpus.fingerprint, boundary)
    return Dataset(corpus, tokens[:boundary], tokens[boundary:], fingerprint, notes)


def training_length(
    tokens: Tokens, request: DataRequest, tokenizer: Tokenizer, split_by_bytes: bool
) -> int:
    if request.val_data or request.val_tokens:
        return len(tokens) if request.val_data else max(len(tokens) - (request.val_tokens or 0), 0)
    if not split_by_bytes or len(tokens) > IN_MEMORY_TOKENS:  # in so many, the two tenths agree
        return len(tokens) * 9 // 10
    ends = np.cumsum(tokenizer.byte_lengths[np.asarray(tokens)])
    goal = int(ends[-1]) * 9 // 10
    after = int(np.searchsorted(ends, goal))
    return after if after and goal - ends[after - 1] < ends[after] - goal else after + 1


def open_corpus(request: DataRequest, tokenizer: Tokenizer) -> Corpus:
    if not request.data:
        tokens = tokenizer.encode(builtin_text())[: request.max_tokens]
        corpus = Corpus(tokens, digest(tokens), "Python's language reference (built in)", [])
    elif request.reader == 1:
        corpus = first_release_corpus(request, tokenizer)
    else:
        sources, _, notes = split_sources(request)
        corpus = _read_sources(sources, request, tokenizer)
        corpus = replace(corpus, notes=notes + corpus.notes)
    if not request.val_data:
        _refuse_unused_field(request, corpus)
    return corpus


def _read_sources(sources: list[Source], request: DataRequest, tokenizer: Tokenizer) -> Corpus:
    tokenizer = tokenizer.for_documents if request.reader > 4 else tokenizer
    notes: list[str] = []
    doubts: list[str] = []
    label = some_of(request.data, 3 if len(request.data) <= 3 else 1)
    shards: list[Shard] = []
    tallies: dict[str, Tally] = {}
    files: dict[str, str] = {}
    whole_files: list[str] = []  # the checksums of those that are used to their end
    total, reused, highest_id, limit = 0, 0, 0, request.max_tokens or 2**62
    with tokenising_bar(sum(map(_size, sources))) as bar:
        for source in (source.fetched() for source in sources):
            if holds_tokens(source):
                shard = find_shard(source, tokenizer.vocab_size)
                checksum, highest, reason = check_ids(shard, tokenizer)
                highest_id, keys = max(highest_id, highest), [checksum]
                if reason:
                    doubts.append(f"{source.label} is unlikely to hold tokens: {reason}")
            else:
                entry = cached_tokens(source, request, tokenizer, limit - total + 1, bar.update)
                shard, checksum, keys = entry.shard, entry.sha256, [entry.sha256, entry.key]
                tallies[source.label], reused = entry.tally, reused + entry.reused
                if shard.count and not total:  # end-of-text goes between documents, not first
                    shard = replace(shard, count=shard.count - 1, offset=tokenizer.dtype.itemsize)
            shards.append(shard)
            files |= dict.fromkeys(keys if shard.count else [], source.label)
            if (total := total + shard.count) >= limit:
                notes.append(
                    f"stopped at {limit:,} tokens, in file {len(shards)} of {len(sources)}"
                )
                break
            whole_files.append(checksum)
    if not total:
        raise UserError(f"{label} is empty: it holds no text. Give something else.")
    if doubts:
        notes.append(f"warning: {doubts[0]}. Save ids as uint16, or as integers in a .npy file")
    if 0 < highest_id < tokenizer.vocab_size // 8 and total > tokenizer.vocab_size:
        notes.append(
            f"warning: no id above {highest_id:,} was seen, of {tokenizer.vocab_size:,}; check "
            f"that the token files were made with the tokenizer {printable(tokenizer.name)}"
        )
    if reused:
        share = "" if reused == len(tallies) else f" for {reused:,} of {len(tallies):,} files"
        notes.append(f"tokens reused from the cache{share}")
    notes += _reading_notes(tallies, request)
    # If --max-tokens ended the reading, the files with fields may be among the others.
    has_fields = len(shards) < len(sources) or any(tally.fields for tally in tallies.values())
    chain = TokenChain(shards, tokenizer.vocab_size)[:limit]
    if len(chain) <= IN_MEMORY_TOKENS:
        return Corpus(array := np.asarray(chain), digest(array), label, notes, files, has_fields)
    fingerprint = _combined(len(chain), digest(sample(chain, FINGERPRINT_WINDOWS)), *whole_files)
    return Corpus(chain, fingerprint, label, notes, files, has_fields)


def _refuse_unused_field(request: DataRequest, *corpora: Corpus) -> None:
    if request.text_field and request.reader > 2 and not any(c.has_fields for c in corpora):
        raise UserError(
            f"--text-field {some_of(request.text_field)} names a field, but {corpora[0].label} "
            "has no records with it. Leave the flag out, or check that a table's name ends in "
            ".csv, .tsv, .json or .jsonl."
        )


def _overlap_notes(train: Tokens, validation: Tokens, tokenizer: Tokenizer) -> list[str]:
    share = share_found_in(train, validation, tokenizer.end_of_text, tokenizer.byte_lengths)
    warning = (
        f"warning: {share:.0%} of the passages sampled from the validation text are also in the "
        "training text, so the validation loss will flatter the model"
    )
    return [warning] if share >= 0.1 else []


def _reading_notes(tallies: dict[str, Tally], request: DataRequest) -> list[str]:
    notes = []
    for fields in dict.fromkeys(tuple(tally.fields) for tally in tallies.values() if tally.fields):
        names = [name for name, tally in tallies.items() if tuple(tally.fields) == fields]
        notes.append(f"took the field {' + '.join(map(repr, fields))} of {some_of(names, 1)}")
    plain = [name for name, tally in tallies.items() if tally.has_text and not tally.fields]
    if plain and request.text_field:
        notes.append(f"read all of {some_of(plain, 1)}, where there are no fields to choose from")
    if names := [name for name, tally in tallies.items() if tally.passed_over]:
        count = sum(tally.passed_over for tally in tallies.values())
        notes.append(f"passed over {count:,} row(s) with no text in {some_of(names, 1)}")
    if names := [name for name, tally in tallies.items() if tally.not_data]:
        notes.append(f"skipped {some_of(names)}, with no obvious text field; see --text-field")
    if dropped := sum(tally.dropped for tally in tallies.values()):
        notes.append(f"dropped Project Gutenberg's header and licence ({dropped:,} characters)")
    return notes


def _size(source: Source) -> int:
    with suppress(OSError):  # reading it will say what is wrong
        return source.remote_bytes or source.path.stat().st_size
    return 0


def _combined(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
