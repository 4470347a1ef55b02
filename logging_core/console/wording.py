"""Puts a printed line into the one form that the grammar reads: `split name: number`.

No rule here looks at the value of a digit, so lines of one shape are all reworded alike.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, lru_cache

from explog.logging_core import names
from explog.logging_core.names import LIKELY, SPLIT

# Every process imports this, and most never print a metric.
compiled = cache(re.compile)

COUNTER = r"(?:mini-?)?batch(?:es)?|epochs?|steps?|iter(?:ation)?s?|episodes?|updates?|round"
NUMBER = r"[-+]?(?:(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_DECIMAL = r"-?\d+\.\d*(?:e[-+]?\d+)?"
_VALUE = r"-?\d+(?:\.\d+(?:e[-+]?\d+)?%?|%)"
_LABEL = r"[a-z][\w@-]{0,40}"
_STATISTICS = {"mean", "avg", "median", "min", "max", "std"}
# A longer array is data, or a whole curve.
_MAX_ELEMENTS = 20

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
"""A pattern, and what takes its place."""

# A warning may have been written onto the end of an unfinished line.
WARNING: Rule = r"(?i)/?[a-z]\S{0,300}\.py:\d+: \w*warning: .*", ""


def lowered(line: str) -> str:
    """`logging`'s level is no word of a name, as it is in `info loss`."""
    return line.replace("INFO", "|").lower()


def reworded(line: str, rules: Iterable[Rule]) -> str:
    for pattern, replacement in rules:
        line = compiled(pattern).sub(replacement, line)
    return line


def rules_for(line: str) -> tuple[str, list[Rule]]:
    """Return the reworded line, and the rules that have changed it."""
    text, used = lowered(line), []
    for rule in _RULES:
        if (changed := reworded(text, [rule])) != text:
            text = changed
            used.append(rule)
    return text, used


def in_english(line: str) -> str:
    return line if line.isascii() else reworded(line, _TRANSLATION)


@lru_cache(maxsize=1024)
def _translated(text: str) -> str:
    words = names.in_english(unicodedata.normalize("NFKC", text))
    return f" {' '.join(words.split())} "


def _one_pair_each(found: re.Match[str]) -> str:
    """Give each of several labels its number, and the word that they share."""
    before, after = found["before"] or "", found["after"] or ""
    labels, numbers = (re.split(r" ?[,/] ?| +", part) for part in found.group("labels", "numbers"))
    splits = [bool(compiled(SPLIT).fullmatch(label)) for label in labels]
    if len(labels) != len(numbers):
        return found[0]
    if all(splits) or _STATISTICS.issuperset(labels):
        pairs = [f"{label} {after or before}".rstrip() for label in labels]
        before = before if after else ""
    elif any(splits) or after or not any(map(names.is_hint, names.parse(labels[0]).words)):
        return found[0]
    elif compiled(f"{SPLIT}|best").fullmatch(before):
        pairs, before = [f"{before} {label}" for label in labels], ""
    else:
        pairs = labels
    return before + "".join(f" | {a}: {b}" for a, b in zip(pairs, numbers, strict=True)) + " |"


def _one_element_each(found: re.Match[str]) -> str:
    """An array has a score for each class or cut-off. Beside NDCG, the first cut-off counts."""
    name, numbers = found["name"], compiled(_DECIMAL).findall(found["numbers"])
    meaning = names.parse(name)
    if meaning.certainty < LIKELY or not meaning.direction or meaning.quantity == "loss":
        return found[0]
    if "ndcg" in found.string:
        return f"{found['opening']}{name}: {numbers[0]}"
    opening = found["opening"]
    return " | ".join(f"{opening}{name}[{index}]: {n}" for index, n in enumerate(numbers)) + " |"


def _one_part_each(found: re.Match[str]) -> str:
    pairs = compiled(r"([a-z]+) ?: *([^, ]+)").findall(found[2])
    has_own = any(names.parse(part).quantity or names.own_split(part) for part, _ in pairs)
    if has_own or not names.direction(found[1]):
        return found[0]
    return "".join(f"| {part} {found[1]}: {number} " for part, number in pairs)


def _unit_as_name(found: re.Match[str]) -> str:
    is_quantity = names.parse(found[3]).certainty == names.SURE
    return f"| {found[1]} {found[3]}: {found[2]} |" if is_quantity else found[0]


def _number_apart(found: re.Match[str]) -> str:
    return f"{found[1]} {found[2]}" if names.parse(found[1]).certainty == names.SURE else found[0]


def _quantity_then_split(found: re.Match[str]) -> str:
    return f"{found[1]} {found[2]}" if names.direction(found[1]) else found[0]


_TRANSLATION: tuple[Rule, ...] = (
    (r" ?([\u3000-\u9fff\uac00-\ud7af\uff00-\uff5f][\u3000-\u9fff\uac00-\ud7af\uff00-\uff5f ]*)",
     lambda found: _translated(found[1])),
    (rf"第 *(\d+(?:/\d+)?) *[个次]? *((?i:{COUNTER}))", r"\2 \1"),
)  # fmt: skip
_RULES: tuple[Rule, ...] = (
    WARNING,
    *_TRANSLATION,
    # Names of several words: `top 5`, `hits (raw) @ 10`, `r^2`, `cohen's kappa`, `highest acc`.
    (r"(?<=\btop) +(?=\d\d?\b(?!\.))|'s ", "-"),
    (r"( \([a-z]+\)) ?(@ ?\d+)\b", r"\2\1"),
    (r" @ ?(?=[\dk])|@ (?=\d)", "@"),
    (r"\br\^(?=\d)", "r"),
    (r"\b(?:highest|lowest)\b", "best"),
    (r"\b(mean|average|avg|std|sum) of (?:the )?(?=[a-z])", r"\1 "),
    # What a progress bar shows is older than a line that is printed onto its end.
    (r"(it/s|s/it), [^\]]*\](?=[a-z])", r"\1] "),
    # `[('acc', 0.5)]`
    (r"\(('[^']+'), (?=[-\d]|np\.|tensor|array)", r"(\1: "),
    # `{'mean return': 0.5}`
    (r"(['\"])([a-z][\w@/-]*(?: [\w@/-]+){1,5})\1(?=:)", r"| \2"),
    # `accuracy: (91%)`
    (r"(?<=[a-z][:=] )\((\d+(?:\.\d+)?%)\)", r"\1"),
    # An enum's member, as `Stage.VALID`.
    (rf"\b(?:stage|split|phase|mode)\.(?=(?:{SPLIT})\b(?![.(=]))", ""),
    # `loss0.478`, which is not `iou0.75: 0.5` or a file's name.
    (r"(?<![^\s\],|])([a-z]{3,20})(\d+\.\d{2,})(?![\w.]| ?[:=]| +\d|-\w)", _number_apart),
    # `loss 0.5 (val)`
    (rf"\b([a-z]\w{{0,40}}) ?[:=]? ?({NUMBER}%?) \(({SPLIT})\)", r"| \3 \1: \2"),
    # `val: 1.25bpc`
    (rf"\b({SPLIT})[:=] ?({_DECIMAL}) ?([a-z]\w{{1,20}})\b(?! ?[:=]| +[-\d])", _unit_as_name),
    # `loss: {'train': 0.5`
    (rf"\b({_LABEL})[-:(\[{{' ]{{2,5}}({SPLIT})'?(?=[:= ]+{_VALUE})", _quantity_then_split),
    # `train/val loss: 0.5/0.7`, `mean/max return 2.5/7.0`, `mae, rmse: 0.2 0.3`
    (
        rf"(?<![\w/@-])(?:(?P<before>{_LABEL})(?: | ?[(\[]))??(?<![\w/])"
        rf"(?P<labels>{_LABEL}(?:(?:, ?| ?/ ?){_LABEL}){{1,20}})[)\]]?"
        rf"(?: (?P<after>{_LABEL}))? ?[:=]? +"
        rf"(?P<numbers>{_VALUE}(?:(?:,? +| ?/ ?){_VALUE}){{1,20}})(?!\.?\d| ?/)",
        _one_pair_each,
    ),
    # `p: 0.5, r: 0.7`
    (
        rf"\bp(?:rec?\.?)?([:= ]+{_VALUE}[ \t,;|]+)r(?:ec\.?)?(?=[:= ]+{_VALUE})",
        r"precision\1recall",
    ),
    # `episode 3 R: 9.0`
    (rf"(\bepisode\b.{{0,80}} )r(?= ?[:=] ?{_VALUE})", r"\1episode_reward"),
    # `mrr: tail: 0.5, head: 0.7`
    (rf"\b({_LABEL}): +((?:[a-z]+ ?: *{_DECIMAL},? *){{2,9}})", _one_part_each),
    # `recall: 0.5-0.6-0.7`
    (r"(?<=: )\d\.\d+(?:-\d\.\d+){2,19}\b", lambda found: f"[{found[0].replace('-', ' ')}]"),
    # `recall: [0.5 0.7]`
    (
        rf"(?<![\w/])(?P<opening>(?:{_LABEL} ){{0,3}})(?P<name>[a-z][\w@/-]{{0,40}})['\"]? ?[:=]? *"
        rf"(?:array\(|tensor\()?\[ *"
        rf"(?P<numbers>{_DECIMAL}(?:,? +{_DECIMAL}){{1,{_MAX_ELEMENTS - 1}}}) *\]",
        _one_element_each,
    ),
    # `acc: 45/50 = 0.9`
    (rf"(acc\w{{0,20}} ?[:=] )[\d.]+ ?/ ?[\d.]+ ?= ?(?={_VALUE})", r"\1"),
    # What else an agent is evaluated by goes without saying.
    (rf"\b({SPLIT}) (?:over|of|on|across|using|for) \d+ episodes(?=: *-?\d+\.\d)", r"\1 reward"),
)
NUMBER_FIRST: Rule = (
    r"(?<![\w.])(\d+(?:\.\d+)?) ?% (?:accuracy|correct)"
    r"|correct:? (?:\d+ ?/ ?\d+ )?\((\d+\.\d+)%?\)",
    r"| accuracy: \1\2%",
)
"""For `91.5% correct`, in a line that has no other metric."""
