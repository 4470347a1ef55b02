"""Masks the secrets in source and config files, and changes as little else as it can.

Restored code must run. So in Python only text in quotes counts as the value of a name, and
`token = tokens[i]` or `key=len` stays.
"""

import re
from collections.abc import Iterator

from explog.logging_core.masking import (
    MASK,
    Span,
    find_all,
    is_secret,
    is_surely_secret,
    masked_spans,
    secret_spans,
)

# The name of every secret ends in one of these. Searching for them is far faster than any pattern.
_ENDINGS = (
    *("key", "token", "secret", "pass", "pwd", "auth", "credential", "cookie", "webhook", "dsn"),
    "connection_string",
)
_QUOTED = r"""(?: "{3}[\s\S]{0,9999}?"{3} | '{3}[\s\S]{0,9999}?'{3}
    | "(?:[^"\\\n]|\\.){0,9999}" | '(?:[^'\\\n]|\\.){0,9999}' )"""
# What follows the name in `a = "x"`, `a: str = "x"`, `"a": "x"` and `"--a", default="x"`.
_ASSIGNED = rf"""(?x) (?P<rest>\w{{0,20}})
    (?: ["']?\]? (?: :\ ?[\w\[\]|\ ]{{1,30}}? )? \ *=\s* | ["']?\ *:\s*
      | (?P<call> ["'],\s* (?:type=\w+,\s*)? (?P<default>default=)? ) )
    (?P<value> [rb]?{_QUOTED} | [\[(] (?:\s*{_QUOTED},?){{1,99}} )"""
_BARE = r"""(?x) (?P<rest>\w{0,20}) (?: \ *: | (?P<equals>\ *=) | (?P<option>\ (?=[^\s-])) ) \ *
    (?P<value> (?!["'\[]) [^\s#] (?:(?!\ \#)[^\r\n])* | (?=\r?\n) )"""
_LEAF = r"(?m)(?:^ *- (?!\w+:)|: +)([^\r\n]+)"  # A value within a block of YAML.
_NO_SECRET = r"(?i)|null|none|true|false|~|\?{3}|\$.*|<.*>|\{\w*\}|\*+|[|>][+-]?"
# Under a name such as `key` or `token`, only a long mix of letters and digits is a secret.
_RANDOM = r"(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z0-9]{12}"


def mask_source(text: str, is_python: bool) -> tuple[str, list[int]]:
    """Return the text without its secrets, and the numbers of the lines that were changed."""
    spans = {span: MASK for span in secret_spans(text) if not _is_code(text, span, is_python)}
    for start, end in () if is_python else spans:
        if text[start - 2 : start] in (": ", "- ") and not text[end : end + 1].strip():
            spans[start, end] = f'"{MASK}"'  # In YAML, a bare star begins an alias.
    for start, end in find_all(text, _ENDINGS):
        if match := re.compile(_ASSIGNED).match(text, end):
            spans |= dict.fromkeys(_quoted_secrets(text, start, match), MASK)
        elif not is_python and (match := re.compile(_BARE).match(text, end)):
            spans |= dict.fromkeys(_bare_secrets(text, start, match), f'"{MASK}"')
    lines = sorted({text.count("\n", 0, start) + 1 for start, _ in spans})
    return masked_spans(text, spans), lines


def _is_code(text: str, span: Span, is_python: bool) -> bool:
    """Tell a template such as `db://{user}:{password}@host`, or a name that a secret spells too."""
    found = text[slice(*span)]
    if is_python and re.fullmatch("[a-z_]+", found):
        before = text[text.rfind("\n", 0, span[0]) + 1 : span[0]]
        return not re.search("[\"'#]", re.sub(_QUOTED, "", before, flags=re.VERBOSE))
    return bool(re.fullmatch(r"\$\{.*\}|(.*:)?(\$?\{[^:]*\}|%s|\$\w+)", found))


def _name(text: str, start: int, match: re.Match[str]) -> tuple[str, str]:
    """Return what stands before a name on its line, and the name."""
    line = text[max(start - 200, 0) : match.end("rest")].rpartition("\n")[2]
    name = re.split(r"[^\w-]", line)[-1]
    return line.removesuffix(name), name


def _holds_secret(name: str, value: str) -> bool:
    if re.fullmatch(_NO_SECRET, value) or not is_secret(name):
        return False
    return is_surely_secret(name) or bool(re.search(_RANDOM, value))


def _quoted_secrets(text: str, start: int, match: re.Match[str]) -> Iterator[Span]:
    before, name = _name(text, start, match)
    # After a comma, a text is the name's value in `get("API_KEY", "...")`, but not in a list.
    if match["call"] and not (match["default"] or re.search(r"(get|env|default)\(.$", before)):
        return
    for quoted in re.compile(_QUOTED, re.VERBOSE).finditer(text, *match.span("value")):
        width = 3 if quoted[0][:3] in ('"""', "'''") else 1
        if _holds_secret(name, quoted[0][width:-width]):
            yield quoted.start() + width, quoted.end() - width


def _bare_secrets(text: str, start: int, match: re.Match[str]) -> Iterator[Span]:
    """Find `name: value` and the block below `name:` in YAML, `NAME=value` and `--name value`."""
    before, name = _name(text, start, match)
    value, begin = match["value"], match.start("value")
    if match["option"] or match["equals"]:
        value = re.split(r"[\s;&\"']", value)[0]
        if _holds_secret(name, value) and (name[0] == "-" or not match["option"]):
            yield begin, begin + len(value)
    elif _holds_secret(name, value):
        yield match.span("value")
    elif is_surely_secret(name) and re.fullmatch("([|>][+-]?)?", value):
        indented = rf"(?:\s*\n {{{len(before)}}}(?: +|- )[^\r\n]*)+"
        block = re.compile(indented).match(text, match.end())
        if block and value:
            yield begin, block.end()
        elif block:
            leaves = re.compile(_LEAF).finditer(text, *block.span())
            yield from (leaf.span(1) for leaf in leaves if not re.fullmatch(_NO_SECRET, leaf[1]))
