"""Keeps secrets out of logs, sinks and messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MASK = "***"

# A name is judged by its last word: `hf_token` is a secret, `token_dim` and `max_tokens` are not.
_SECRET_NAME = re.compile(
    r"(?:password|passwd|passphrase|secret|apikey|credentials?|authorization|webhook(?:_url)?"
    r"|(?:^|_)(?:pwd|auth|token|dsn|key))$"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|class|image|placeholder"
    r"|initializer|per|max|min|num|n)_token|(?:sort|label|text|input|output|target|image|data"
    r"|metric|monitor|state|model|cache|group|feature|prompt|obs|rng|primary)_key)$"
)
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|\b(?:hf_|sk-|ghp_|github_pat_|xox[bp]-)[\w-]{20,}"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]{1,100})=([^\s,&]+)")
# A shorter value would turn up by chance in unrelated text.
_MIN_SCRUBBED_LENGTH = 6

_known: set[str] = set()


def is_secret(name: str) -> bool:
    """Tell whether an argument of this name holds a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def scrub(text: str) -> str:
    """Mask what looks like a secret, and every secret that this process has masked before."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _SECRET_SHAPE.sub(MASK, text)


def mask_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of JSON-like arguments with secrets masked, at any depth."""
    _masked(args, secret=False)  # Learns the secrets, which may also stand under an earlier name.
    return dict(_masked(args, secret=False))


def mask_command(command: Sequence[str]) -> list[str]:
    """Mask `--api-key X`, `--api-key=X` and `api_key=X` in a command line."""
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        name, equals, value = word.partition("=")
        follows_option = previous.startswith("-") and "=" not in previous
        if follows_option and is_secret(previous) and not word.startswith("--"):
            words.append(_hide(word))
        elif equals and " " not in name and is_secret(name):
            words.append(f"{name}={_hide(value)}")
        else:
            words.append(_ASSIGNMENT.sub(_mask_assignment, word))
    return [scrub(word) for word in words]


def _mask_assignment(match: re.Match[str]) -> str:
    return f"{match[1]}={_hide(match[2])}" if is_secret(match[1]) else match[0]


def _masked(value: Any, secret: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _masked(item, secret or is_secret(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secret) for item in value]
    if secret and value not in (None, "") and not isinstance(value, bool):
        return _hide(str(value))
    return scrub(value) if isinstance(value, str) else value


def _hide(secret: str) -> str:
    if len(secret) >= _MIN_SCRUBBED_LENGTH:
        _known.add(secret)
    return MASK
