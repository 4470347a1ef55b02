"""What a run's setting is for, and when two runs have the same value of it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, Literal

from explog.logging_core.log.values import dotted

_SEED = r"(?<![a-z])seeds?(?![a-z])|manualseed|random_state"
_MACHINE = r"device|gpu(_id)?|(num_)?workers|(master_)?port"
# What a run is called, and where it writes.
_OUTPUT = (
    r"out(put)?|(out(put)?|save|log(ging)?|work|run|results?|ckpt|checkpoint)[_-]?(dir|folder)"
    r"|(out(put)?|save|log)[_-]?(path|file)|(run|exp|experiment|job)[_-]?(name|id)|comment|notes?"
)
# These mostly say that too, but `model_dir` or `exp_file` may be what a run starts from.
_LIKELY_OUTPUT = (
    r".*(?<![a-z])(out(put)?|save|log|result|work|run|exp(eriment)?|job|snapshot|tb|tensorboard)"
    r"s?(_\w+)?_?(dir|path|folder|location|file|name|id|tag|label)|(.*[._])?(desc(ription)?|suffix|postfix)"
    r"|name|(.*\.)?(remarks?|memo|tag|save|exp"
    r"|date|(\w+_)?time(stamp)?|(model|pred\w*)_?dir|(ckpt|checkpoints?)_?(dir|path))"
)
_CONFIG_FILES = (".py", ".gin", ".cfg", ".conf", ".config", ".ini")


@cache
def role_of(key: str) -> Literal["seed", "circumstance", "setting"]:
    """A rerun may have other circumstances: it may write elsewhere, or run on another machine."""
    if re.search(_SEED, key, re.IGNORECASE):
        return "seed"
    is_circumstance = re.fullmatch(rf"(.*\.)?({_OUTPUT}|{_MACHINE})", key, re.IGNORECASE)
    return "circumstance" if is_circumstance else "setting"


@cache
def names_a_run(key: str) -> bool:
    """Tell whether a setting only says what a run is called, or where it writes."""
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)
    return bool(re.fullmatch(rf"(.*\.)?({_OUTPUT})|{_LIKELY_OUTPUT}", key, re.IGNORECASE))


def meaning_of(key: str) -> str:
    """Return what the names of one setting have in common, where a library repeats the parser's."""
    ending = key.rpartition(".")[2]
    return "output" if names_a_run(key) else ending.lower().replace("learning_rate", "lr")


def _is_setting(argument: tuple[str, Any]) -> bool:
    """The name of a config file says only where the settings are."""
    key, value = argument
    return not (names_a_run(key) or (isinstance(value, str) and value.endswith(_CONFIG_FILES)))


def as_number(value: object) -> float | None:
    """Return a number, also one that a command line gave as text. NaN counts as none."""
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    if isinstance(value, float):
        return None if math.isnan(value) else value
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def identity(value: object) -> object:
    """Return something hashable that is the same for `1`, `1.0` and `"1"`."""
    if value is None:
        return "null"
    number = as_number(value)
    return spelled(value) if number is None else number


def spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that some runs lack or have another value for.

    Where `identity` pools runs, this tells them apart: a script may treat `1`, `"1"` and `True`
    differently. `1.0` is the same as `1`, and NaN as NaN.
    """

    def is_same(one: object, other: object) -> bool:
        is_equal = one == other and isinstance(one, bool) == isinstance(other, bool)
        return is_equal or repr(one) == repr(other)

    return [
        key
        for key in dict.fromkeys(chain.from_iterable(settings))
        if not all(is_same(own.get(key, ...), settings[0].get(key, ...)) for own in settings)
    ]


def tell_apart(
    args: list[dict[str, Any]],
    more: Sequence[Mapping[str, Any]],
    counts: Callable[[str], bool] = bool,
) -> None:
    """Add to each run's arguments those further settings that differ among runs with the same."""
    if not more or more.count(more[0]) == len(more):
        return
    alike = defaultdict(list)
    for own, further in zip(args, more, strict=True):
        if further:
            alike[repr(list(filter(_is_setting, own.items())))].append(further)
    groups = (list(map(dotted, each)) for each in alike.values() if each.count(each[0]) < len(each))
    keys = dict.fromkeys(filter(counts, chain.from_iterable(map(differing_keys, groups))))
    flat, seen = list(map(dotted, more)) if keys else [], set()
    for key in keys:
        # A script may have one setting as `dropout`, and again as `model_args.dropout`.
        name = meaning_of(key).partition("#")[0]
        if (column := (name, repr([own.get(key) for own in flat]))) not in seen:
            seen.add(column)
            for own, further in zip(args, flat, strict=True):
                own.setdefault(key, further.get(key))
