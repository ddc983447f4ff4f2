"""Bring what an earlier release stored up to today's format. The file itself is never changed.

Run folders need no migration: format 2 only adds files, and keys to the lines of the log.
"""

from ..edits.record import BY_NAME


def checkpoint_1_to_2(contents: dict) -> dict:
    """The new settings' defaults are what format 1 did, but for the way that it read files."""
    return contents | {"format_version": 2, "cfg": contents["cfg"] | {"reader": 1}}


def checkpoint_2_to_3(contents: dict) -> dict:
    """Format 2 knew one kind of tokenizer, GPT-2's, which needs only its vocabulary and merges."""
    return contents | {"format_version": 3, "tokenizer_extras": "{}", "edits": None}


def checkpoint_3_to_4(contents: dict) -> dict:
    """Format 3 always held all of a model's weights, so it had no base."""
    return contents | {"format_version": 4, "base": None}


def checkpoint_4_to_5(contents: dict) -> dict:
    """Format 4 took the fingerprints of edits in another way, so only their names can be used."""
    edits = contents.get("edits")
    names = edits and {kind: dict.fromkeys(found, BY_NAME) for kind, found in edits.items()}
    return contents | {"format_version": 5, "edits": names}


def checkpoint_5_to_6(contents: dict) -> dict:
    """Format 5 knew records only by their usual fields, and added no system message."""
    added: dict = {"prompt_field": [], "answer_field": None, "system": None}
    return contents | {"format_version": 6, "cfg": contents["cfg"] | added}


CHECKPOINT_MIGRATIONS = {  # by the version before
    1: checkpoint_1_to_2,
    2: checkpoint_2_to_3,
    3: checkpoint_3_to_4,
    4: checkpoint_4_to_5,
    5: checkpoint_5_to_6,
}
