"""Keeps secrets out of logs, sinks and messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MASK = "***"

# A name is judged by its last word: `hf_token` is a secret, `token_dim` and `max_tokens` are not.
_SECRET_NAME = re.compile(
    r"(?:passw(?:or)?d|passphrase|secret|credential|authorization|cookie|webhook(?:_url)?"
    r"|(?:api|access|private|secret)_?key(?:_id)?|(?:api|access|auth|hf|hub)_?token"
    r"|(?:db|smtp|user)_pass|connection_string)s?(?:_?\d+)?$"
)
_LIKELY_SECRET_NAME = re.compile(r"(?:^|_)(?:pwd|auth|token|dsn|key)$")
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:(?:pad|eos|eot|bos|unk|sep|cls|mask|start|end|stop|special|class|image|placeholder"
    r"|initializer|per|max|min|num|n|first|last|next|blank)_token|(?:sort|label|text|input|output"
    r"|target|image|data|metric|monitor|state|model|cache|group|feature|prompt|obs|rng|primary"
    r"|loss|stage|split|caption|index|partition|mask|reward|action)_key|no_auth)$"
)
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|\b(?:hf_|sk-|gh[pos]_|github_pat_|xox[bp]-)(?=[\w-]{0,60}[^\W_]{16})[\w-]+"
)
# `name=value`, `--name value` or `"name": "value"` within a longer text. Only the name is
# consumed, because the value may hold further names.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(--[\w.-]{1,100} +(?!-)|[\w.-]{1,100}(?:=|["']: ?))"""
    r"""(?=("[^"]{1,999}"|'[^']{1,999}'|[^\s,&"')}]{1,999}))"""
)
# A shorter value would turn up by chance in unrelated text.
_MIN_SCRUBBED_LENGTH = 6

_known: set[str] = set()


def is_secret(name: str) -> bool:
    """Tell whether an argument of this name holds a secret."""
    words = _words(name)
    is_likely = _LIKELY_SECRET_NAME.search(words) and not _HARMLESS_NAME.search(words)
    return bool(is_likely or _SECRET_NAME.search(words))


def scrub(text: str) -> str:
    """Mask what looks like a secret, and every secret that this process has masked before."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _SECRET_SHAPE.sub(MASK, text)


def mask_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of JSON-like arguments with secrets masked, at any depth."""
    _masked(args, "")  # Learns the secrets, which may also stand under an earlier name.
    return dict(_masked(args, ""))


def mask_command(command: Sequence[str]) -> list[str]:
    """Mask `--api-key X`, `--api-key=X` and `api_key=X` in a command line."""
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, equals, value = word.partition("=")
        follows_option = previous.startswith("-") and "=" not in previous
        if follows_option and is_secret(previous) and not word.startswith("--"):
            words.append(_hide(previous, word))
        elif equals and " " not in name and is_secret(name):
            words.append(f"{name}={_hide(name, value)}")
        else:
            words.append(word)
    return [mask_text(word) for word in words]


def mask_text(text: str) -> str:
    """Do as `scrub`, and also mask each value that follows the name of a secret."""
    pieces, end = [], 0
    for match in _NAMED_VALUE.finditer(text):
        if match.start() >= end and is_secret(match[1]):
            pieces += [text[end : match.end()], MASK]
            end = match.end(2)
    return scrub("".join(pieces) + text[end:])


def _masked(value: Any, secret_name: str) -> Any:
    if isinstance(value, Mapping):
        return {k: _masked(v, k if is_secret(k) else secret_name) for k, v in value.items()}
    if isinstance(value, list):
        if not secret_name and all(isinstance(item, str) for item in value):
            return mask_command(value)
        return [_masked(item, secret_name) for item in value]
    if secret_name and value not in (None, "") and not isinstance(value, bool):
        return _hide(secret_name, str(value))
    return mask_text(value) if isinstance(value, str) else value


def _hide(name: str, secret: str) -> str:
    # A plain word under a doubtful name, as in `join_key=caption`, must not vanish everywhere.
    is_doubtful = re.fullmatch("[a-z_]{,15}", secret) and not _SECRET_NAME.search(_words(name))
    if len(secret) >= _MIN_SCRUBBED_LENGTH and not is_doubtful:
        _known.add(secret)
    return MASK


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower().strip("_")
