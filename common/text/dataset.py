"""From a request to the tokens that train and those that validate."""

import math
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
from tqdm import tqdm

from ..support.errors import UserError, some_of
from ..support.storage import checksum
from .corpus import Source, builtin_text, split_sources
from .request import DataRequest
from .token_cache import cached_tokens
from .token_files import checked_shard, find_shard
from .tokenizer import Tokenizer
from .tokens import Shard, TokenChain, Tokens, digest, sample

IN_MEMORY_TOKENS = 2**23
FINGERPRINT_WINDOWS = 1024
PASSAGES, SEARCHED_TOKENS = 32, 2**26
FLATTERED = "so the validation loss will flatter the model"


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens  # uint16, or uint32 for a vocabulary of over 65,536
    fingerprint: str  # of the tokens, so a file saved another way is still the same data
    label: str
    notes: list[str]
    files: dict = field(default_factory=dict)  # each shard's label, by its checksum and its path
    has_fields: bool = False  # some of it came from a field of a record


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


# Learning a tokenizer opens the corpus. The run takes that one, whose notes say what was new.
opened_ahead: WeakKeyDictionary[Tokenizer, tuple[DataRequest, Corpus]] = WeakKeyDictionary()


def open_dataset(
    request: DataRequest, tokenizer: Tokenizer, context_length: int, split_by_bytes: bool = False
) -> Dataset:
    """Training gets at least one window. Validation may be shorter than one."""
    opened_for, corpus = opened_ahead.pop(tokenizer, (None, None))
    if corpus is None or opened_for != request:
        corpus = open_corpus(request, tokenizer)
    tokens, notes, needed = corpus.tokens, list(corpus.notes), context_length + 1
    if not request.val_data:
        with_a_tenth = max(math.ceil(needed * 10 / 9), 11)
        needed = needed + request.val_tokens if request.val_tokens else with_a_tenth
    if len(tokens) < needed:
        held = f" with --val-tokens {request.val_tokens}" if request.val_tokens else ""
        more = "Raise --max-tokens" if len(tokens) == request.max_tokens else "Add text"
        raise UserError(
            f"{corpus.label} is too short: found {len(tokens):,} tokens, and context length "
            f"{context_length:,}{held} needs {needed:,}. {more} or lower --context-length."
        )
    if request.val_data:
        return _validated_apart(corpus, request, tokenizer)
    boundary = training_length(tokens, request, tokenizer, split_by_bytes)
    boundary = min(max(boundary, context_length + 1), len(tokens) - 2)
    if isinstance(tokens, np.ndarray):  # a larger corpus is not read ahead of the run
        notes += _overlap_notes(tokens[:boundary], tokens[boundary:], tokenizer)
    is_usual = boundary == len(tokens) * 9 // 10 or request.reader == 1
    fingerprint = corpus.fingerprint if is_usual else checksum(repr((corpus.fingerprint, boundary)))
    return Dataset(corpus, tokens[:boundary], tokens[boundary:], fingerprint, notes)


def _validated_apart(corpus: Corpus, request: DataRequest, tokenizer: Tokenizer) -> Dataset:
    apart = replace(request, data=request.val_data, max_tokens=request.val_tokens)
    other = _read_sources(split_sources(request)[1], apart, tokenizer, [])
    _refuse_unused_field(request, corpus, other)
    if len(other.tokens) < 2:
        raise UserError(f"{other.label} is too short: validation needs 2 tokens. Add text.")
    notes = corpus.notes + [f"validation: {note}" for note in other.notes]
    if both := sorted({name for key, name in other.files.items() if key in corpus.files}):
        notes.append(f"warning: {some_of(both)} is in both --data and --val-data, {FLATTERED}")
    else:
        notes += _overlap_notes(corpus.tokens, other.tokens, tokenizer)
    fingerprint = checksum(repr((corpus.fingerprint, other.fingerprint)))
    return Dataset(corpus, corpus.tokens, other.tokens, fingerprint, notes)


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
    if request.data:
        sources, _, notes = split_sources(request)
        corpus = _read_sources(sources, request, tokenizer, notes)
    else:
        tokens = tokenizer.encode(builtin_text())[: request.max_tokens]
        corpus = Corpus(tokens, digest(tokens), "Python's language reference (built in)", [])
    if not request.val_data:
        _refuse_unused_field(request, corpus)
    return corpus


def _read_sources(
    sources: list[Source], request: DataRequest, tokenizer: Tokenizer, notes: list[str]
) -> Corpus:
    label = some_of(request.data, 3 if len(request.data) <= 3 else 1)
    tokenizer = tokenizer.for_documents if request.reader > 4 else tokenizer
    limit = request.max_tokens or 2**62
    shards = _tokenise(sources, request, tokenizer, limit, notes)
    chain = TokenChain(shards, tokenizer.vocab_size)[:limit]
    if not len(chain):
        raise UserError(f"{label} is empty: it holds no text. Give something else.")
    if is_cut := len(chain) == limit:
        notes.append(f"stopped at {limit:,} tokens, in file {len(shards)} of {len(sources)}")
    notes += _reading_notes(shards, request)
    tokens: Tokens = np.asarray(chain) if len(chain) <= IN_MEMORY_TOKENS else chain
    if request.reader == 1:
        fingerprint = shards[0].checksum
    elif isinstance(tokens, np.ndarray):
        fingerprint = digest(tokens)
    else:  # too many to read them all
        whole = [shard.checksum for shard in (shards[:-1] if is_cut else shards)]
        sampled = digest(sample(chain, FINGERPRINT_WINDOWS))
        fingerprint = checksum(repr((len(chain), sampled, *whole)))
    files = {key: shard.label for shard in chain.shards for key in (shard.checksum, shard.path)}
    # If --max-tokens ended the reading, the files with fields may be among the others.
    has_fields = len(shards) < len(sources) or any(shard.tally.fields for shard in shards)
    return Corpus(tokens, fingerprint, label, notes, files, has_fields)


def _tokenise(
    sources: list[Source], request: DataRequest, tokenizer: Tokenizer, limit: int, notes: list[str]
) -> list[Shard]:
    """The first files, which together have `limit` tokens or more."""
    if request.reader == 1:
        return [cached_tokens(sources, request, tokenizer, limit, int)]
    shards, total, size = [], 0, sum(source.size for source in sources)
    with tqdm(None, "Tokenising", size, unit="B", unit_scale=True, delay=1, disable=None) as bar:
        for source in map(Source.fetched, sources):
            if shard := find_shard(source, tokenizer.vocab_size):
                shard = checked_shard(shard, tokenizer, notes)
            else:
                shard = cached_tokens([source], request, tokenizer, limit - total + 1, bar.update)
                bar.update(source.size if shard.reused else 0)
                if shard.count and not total:  # end-of-text goes between documents, not first
                    shard = replace(shard, count=shard.count - 1, offset=tokenizer.dtype.itemsize)
            shards.append(shard)
            if (total := total + shard.count) >= limit:
                break
    return shards


def _refuse_unused_field(request: DataRequest, *corpora: Corpus) -> None:
    if request.text_field and request.reader > 2 and not any(c.has_fields for c in corpora):
        raise UserError(
            f"--text-field {some_of(request.text_field)} names a field, but {corpora[0].label} "
            "has no records with it. Leave the flag out, or check that a table's name ends in "
            ".csv, .tsv, .json or .jsonl."
        )


def _overlap_notes(train: Tokens, validation: Tokens, tokenizer: Tokenizer) -> list[str]:
    """A warning, if a tenth of some passages of the validation text are in the training text."""
    passages = set()
    for start in range(0, len(validation), len(validation) // PASSAGES + 1):
        window = np.asarray(validation[start : start + 256])
        # Documents may come in another order, so a passage stays inside one.
        first, *whole = np.split(window, np.flatnonzero(window == tokenizer.end_of_text))
        passage = whole[0][1:] if whole else first
        sizes = np.cumsum(tokenizer.byte_lengths[passage])
        if len(passage) and sizes[-1] >= 32:  # a shorter one may recur by chance
            passages.add(passage[: np.searchsorted(sizes, 128) + 1].tobytes())
    starts = range(0, min(len(train), SEARCHED_TOKENS), 2**22) if passages else ()
    blocks = (np.asarray(train[start : start + 2**22 + 256]).tobytes() for start in starts)
    share = len({p for block in blocks for p in passages if p in block}) / max(len(passages), 1)
    found = f"{share:.0%} of the passages sampled from the validation text"
    return [f"warning: {found} are also in the training text, {FLATTERED}"] if share >= 0.1 else []


def _reading_notes(shards: list[Shard], request: DataRequest) -> list[str]:
    notes, tallies = [], {shard.label: shard.tally for shard in shards}
    if reused := sum(shard.reused for shard in shards):
        some = f" for {reused:,} of {len(shards):,} files" if reused < len(shards) else ""
        notes.append(f"tokens reused from the cache{some}")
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
