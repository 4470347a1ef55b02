"""The arguments of a script that has no parser, as its command line reads."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from explog.logging_core.log.values import plain_args
from explog.logging_core.masking import takes_secret

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def guess_args(words: Sequence[str]) -> dict[str, Any]:
    """Read `--key=value`, `--key value...`, `key=value` and `--flag` from a script's arguments."""
    found: dict[str, list[str]] = {}
    option = None
    for word in words:
        match = re.fullmatch(r"(--?|\+{0,2})([A-Za-z_][\w./-]*)(?:=(.*))?", word, re.DOTALL)
        # A secret may look like anything, and must not end up as a name.
        secret_due = option and takes_secret(option) and not found[option] and word[:2] != "--"
        if match and not secret_due and (match[1].startswith("-") or match[3] is not None):
            name = match[2].replace("-", "_")
            found[name] = [] if match[3] is None else [match[3]]
            option = name if match[3] is None else None
        elif word == "--":
            option = None
        elif option:
            found[option].append(word)
    return plain_args({name: _guess_value(texts) for name, texts in found.items()})


def _guess_value(texts: list[str]) -> Any:
    if len(texts) != 1:
        return [_guess_value([text]) for text in texts] or True
    text = texts[0]
    if not re.match(r"0\d|.*_", text):  # `007` and `2024_01` are labels.
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
    return _CONSTANTS.get(text.lower(), text)
