"""Bring what an earlier release stored up to today's format. The file itself is never changed.

Whatever else a later format added has a default, which is what the earlier ones did. Run folders
need no migration: format 2 only adds files, and keys to the lines of the log.
"""

from ..edits.record import BY_NAME


def migrated(checkpoint: dict) -> dict:
    version, changes = checkpoint["format_version"], {}
    if version < 2:  # it read files by the first rules
        changes["cfg"] = checkpoint["cfg"] | {"reader": 1}
    if version < 3:  # it knew only GPT-2's kind of tokenizer: a vocabulary and merges
        changes |= {"tokenizer_extras": "{}", "edits": None}
    elif version < 5 and (edits := checkpoint.get("edits")):
        # It took the fingerprints of edits in another way, so only their names can be used.
        changes["edits"] = {kind: dict.fromkeys(found, BY_NAME) for kind, found in edits.items()}
    return checkpoint | changes
