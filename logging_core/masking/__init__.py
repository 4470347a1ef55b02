"""Keeps secrets out of logs, sinks and messages."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

MASK = "***"
Span = tuple[int, int]

# Every Python below `explog run` imports this module, and most never use a pattern.
_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)

# A name is judged by its last word: `hf_token` is a secret, `token_dim` and `max_tokens` are not.
_SECRET_NAME = (
    r"(?:passw(?:or)?d|passphrase|secret|credential|authorization|cookie|webhook(?:_url)?"
    r"|(?:api|access|private|secret)_?key(?:_id)?|(?:api|access|auth|hf|hub)_?token"
    r"|(?:db|smtp|user)_pass|connection_string)s?(?:_?\d+)?$"
)
_LIKELY_SECRET_NAME = r"(?:^|_)(?:pwd|auth|token|dsn|key)$"
_HARMLESS_NAME = (
    r"(?:^|_)(?:(?:pad|eos|eot|bos|unk|sep|cls|mask|start|end|stop|special|class|image|placeholder"
    r"|initializer|per|max|min|num|n|first|last|next|blank)_token|(?:sort|label|text|input|output"
    r"|target|image|data|metric|monitor|state|model|cache|group|feature|prompt|obs|rng|primary"
    r"|loss|stage|split|caption|index|partition|mask|reward|action)_key|no_auth)$"
)
_SECRET_SHAPE = r"""(?x)
    # `user:password` in a URL. The password may hold @ or /, but `host:8080/` is no password.
      (?<=://) [^/\s:]{0,200} : (?!\d{1,5}/) (?:(?!://)[^\s@"']){1,999}
      (?:@[^/\s@"']{0,200}){0,9} (?=@)
    | (?<=://) [\w.~%-]{16,200} (?=@)                                  # A token as the user.
    | (?<=[?&]sig=) [^\s&"']+ | (?<=[?&-][Ss]ignature=) [^\s&"']+      # A signed URL.
    | (?<=Bearer\ ) [\w.~+/=-]{16,}
    | \b (?:hf_|sk-|gh[oprsu]_|github_pat_|gl(?:pat|dt|rt)-|xox[abpr]-|wandb_v1_)
      (?=[\w-]{0,60}[^\W_]{16}) [\w-]+
    | \b (?:A[KS]IA[A-Z0-9]{16} | AIza[\w-]{35} | dapi[0-9a-f]{32}) \b  # AWS, Google, Databricks.
    | (?<![\w-]) eyJ[\w-]{8,} \. eyJ[\w-]{8,} \. [\w-]*                # A JSON web token.
    """
_SHAPE_HINTS = (
    *("://", "sig=", "signature=", "bearer ", "hf_", "sk-", "github_pat_", "glpat-", "gldt-"),
    *("glrt-", "xox", "wandb_v1_", "akia", "asia", "aiza", "dapi", "eyj"),
    *(f"gh{kind}_" for kind in "oprsu"),
)
_PRIVATE_KEY = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([^-]{16,9999})-----END"
# A name and its value within a longer text. Only the name is consumed, because the value may hold
# further names.
_NAMED_VALUE = r"""(?x) (?<![\w.-])
    (?: (?: --[\w.-]{1,100}\ +(?!-) | [\w.-]{1,100} (?: = | ["']:\ ? ) )
        (?= (?P<value> "[^"]{1,999}" | '[^']{1,999}' | [^\s,&"')}]{1,999} ) )
      # As in HTTP and YAML, but not in the middle of a sentence.
      | (?: (?<![^\n"'{=]) | (?<=[\ ,]\ ) ) [\w.-]{1,100} : (?!//) \ *
        (?= (?P<rest> "[^"]{1,999}" | '[^']{1,999}' | [^\s"'}][^\n"'}]{0,999} ) ) )
    """
# A shorter value would turn up by chance in unrelated text.
_MIN_SCRUBBED_LENGTH = 6
_MIN_VARIABLE_LENGTH = 8
# Up to here, a search for each secret is faster than one pass for all.
_FEW_SECRETS = 100

_known: set[str] = set()
"""The secrets that are masked wherever they turn up."""
_lengths: dict[str, set[int]] = {}
"""Their lengths by their first characters, so that any number of them is found in one pass."""
_by_value: set[str] = set()
"""Every value that was masked in the arguments, however short."""
_secret_options: set[str] = set()
"""Options such as `-p`, which only the script's parser knows to take a secret."""


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Tell whether an argument of this name holds a secret."""
    words = _words(name)
    is_likely = _compiled(_LIKELY_SECRET_NAME).search(words)
    return is_surely_secret(name) or bool(is_likely and not _compiled(_HARMLESS_NAME).search(words))


def is_surely_secret(name: str) -> bool:
    """Do as `is_secret`, but not for names such as `key` and `token`, which have other uses."""
    return bool(_compiled(_SECRET_NAME).search(_words(name)))


def add_secret_options(options: Iterable[str]) -> None:
    """Mask the values of these options in a command line, whatever their names."""
    _secret_options.update(options)


def add_secret_variables(environment: Mapping[str, str]) -> None:
    """Mask the values of variables such as `HF_TOKEN` wherever they turn up. Paths are none."""
    for name, value in environment.items():
        is_mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value)
        if len(value) >= _MIN_VARIABLE_LENGTH and is_mixed and value[0] != "/" and is_secret(name):
            _hide(name, value)


def hidden(value: Any) -> Any:
    """Mask an argument that is a secret, whatever its name."""
    return _masked(list(value) if isinstance(value, tuple) else value, "password")


def scrub(text: str) -> str:
    """Mask what looks like a secret, and every secret that this process has masked before."""
    return masked_spans(text, dict.fromkeys(secret_spans(text), MASK))


def has_known_secret(text: str) -> bool:
    return any(_known_spans(text))


def secret_spans(text: str) -> Iterator[Span]:
    """Yield the places that `scrub` masks."""
    yield from _known_spans(text)
    # The pattern is slow, so it sees only the lines that could match.
    end = 0
    for hint, _ in sorted(find_all(text, _SHAPE_HINTS)):
        if hint >= end:
            start, end = text.rfind("\n", 0, hint) + 1, text.find("\n", hint) + 1 or len(text)
            yield from (m.span() for m in _compiled(_SECRET_SHAPE).finditer(text, start, end))
    if "PRIVATE KEY-----" in text:
        yield from (match.span(1) for match in _compiled(_PRIVATE_KEY).finditer(text))


def find_all(text: str, words: Iterable[str]) -> Iterator[Span]:
    """Yield each place of these lower-case words, in whatever case the text has them."""
    lowered = text.encode("ascii", "replace").lower().decode()  # This keeps every place.
    for word in words:
        yield from _places(lowered, word)


def masked_spans(text: str, masks: Mapping[Span, str]) -> str:
    """Put each mask in its place. Places that overlap share the mask of the first."""
    pieces, end = [], 0
    for start, stop in sorted(masks, key=lambda span: (span[0], -span[1])):
        if start >= end:
            pieces += [text[end:start], masks[start, stop]]
        end = max(end, stop)
    return "".join(pieces) + text[end:]


def mask_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of JSON-like arguments with secrets masked, at any depth."""
    _masked(args, "")  # Learns the secrets, which may also stand under an earlier name.
    return dict(_masked(args, ""))


def mask_command(command: Sequence[str]) -> list[str]:
    """Mask `--api-key X`, `--api-key=X`, `api_key=X` and `--api-keys X Y` in a command line."""
    words, option = [], ""
    for word in command:
        name, equals, value = word.partition("=")
        if option and not word.startswith("--"):
            words.append(_hide(option, word))
            option = option if option.endswith(("keys", "tokens", "secrets", "words")) else ""
        elif equals and " " not in name and _takes_secret(name):
            words.append(f"{name}={_hide(name, value)}")
            option = ""
        elif word[2:] and word[:2] in _secret_options:  # As in `-pSECRET`.
            words.append(word[:2] + _hide(word[:2], word[2:]))
        else:
            words.append(word)
            option = word if word.startswith("-") and not equals and _takes_secret(word) else ""
    return [mask_text(word) for word in words]


def mask_own_command(command: Sequence[str]) -> list[str]:
    """Do as `mask_command`, and also mask each word that the arguments have shown to be secret."""
    parts = (word.rpartition("=") for word in mask_command(command))
    return [name + sign + (MASK if value in _by_value else value) for name, sign, value in parts]


def mask_text(text: str) -> str:
    """Do as `scrub`, and also mask each value that follows the name of a secret."""
    pieces, end = [], 0
    for match in _compiled(_NAMED_VALUE).finditer(text):
        if match.start() >= end and is_secret(match[0]):
            pieces += [text[end : match.end()], MASK]
            end = match.end("value" if match["value"] else "rest")
    return scrub("".join(pieces) + text[end:])


def _known_spans(text: str) -> Iterator[Span]:
    if len(_known) <= _FEW_SECRETS:
        for secret in tuple(_known):
            yield from _places(text, secret)
        return
    for start in range(len(text)):
        for length in _lengths.get(text[start : start + _MIN_SCRUBBED_LENGTH], ()):
            if (found := text[start : start + length]) in _known:
                yield start, start + len(found)


def _places(text: str, word: str) -> Iterator[Span]:
    start = -1
    while (start := text.find(word, start + 1)) >= 0:
        yield start, start + len(word)


def _takes_secret(option: str) -> bool:
    return option in _secret_options or is_secret(option)


def _masked(value: Any, secret_name: str) -> Any:
    if isinstance(value, Mapping):
        return {k: _masked(v, k if is_secret(k) else secret_name) for k, v in value.items()}
    if isinstance(value, list):
        if not secret_name and all(isinstance(item, str) for item in value):
            return mask_command(value)
        return [_masked(item, secret_name) for item in value]
    if secret_name and value not in (None, "") and not isinstance(value, bool):
        _by_value.add(str(value))
        return _hide(secret_name, str(value))
    return mask_text(value) if isinstance(value, str) else value


def _hide(name: str, secret: str) -> str:
    # A plain word under a doubtful name, as in `join_key=caption`, must not vanish everywhere.
    is_plain = re.fullmatch("[a-z_]{,15}", secret)
    is_doubtful = is_plain and not is_surely_secret(name)
    if len(secret) >= _MIN_SCRUBBED_LENGTH and not is_doubtful:
        _lengths.setdefault(secret[:_MIN_SCRUBBED_LENGTH], set()).add(len(secret))
        _known.add(secret)
    return MASK


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower().strip("_")
