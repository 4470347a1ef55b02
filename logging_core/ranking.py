"""Which of a run's metrics tells most about it, going by their names and how they are reported."""

from collections.abc import Collection, Iterable, Mapping

from explog.logging_core.names import (
    LIKELY,
    MEANS,
    direction,
    is_headline,
    is_held_out,
    is_loss,
    is_result,
    is_reward,
    parse,
)

# A script computes these because accuracy says too little about its task.
_TASK_SCORES = ("f_1", "f_score", "dice", "iou", "miou", "map", "auc")
# These are a part of the loss, or the loss in another unit.
_LOSS_TERMS = (
    *("cross_entropy", "nll", "recon", "kld", "divergence", "cost", "likelihood"),
    *("perplexity", "bpb"),
)
_SECONDARY = frozenset(("best", "step", "batch", "min", "max", "5"))
_WHOLE_LOSS = frozenset(("printed", "train", "training", "total", "loss"))


def result_column(names: Iterable[str]) -> str | None:
    """Return the metric by which a run is best judged: a validation score, if it has one."""
    names = list(filter(direction, names))
    results = list(filter(is_result, names))
    return most_telling(results) or loss_column(names) or next(iter(names), None)


def most_telling(
    results: Collection[str],
    declared: Collection[str] = (),
    reported: Mapping[str, str] | None = None,
) -> str | None:
    """Return the first of some results: validation before test, and a score before a loss.

    `reported` says in which order and how a script reports them, as the fact `scores` does.
    """
    how = reported or {}
    order = {name: index for index, name in enumerate(how)}

    def kind(name: str) -> str:
        return "reward" if is_reward(name) else parse(name).quantity

    marked = {name for name in results if is_held_out(name) and "after" not in parse(name).words}
    marked_kinds = set(map(kind, marked))
    wholes = {name for name in marked if how.get(name) != "batches"}
    validated = [name for name in wholes if parse(name).split == "val"]
    validated_kinds = set(map(kind, validated))
    picking_kinds = {kind(name) for name in validated if how.get(name, "saves") == "saves"}
    # A script that reports `best_val_loss` keeps that, though its source may not show where.
    recorded_kinds = {kind(name) for name in results if "best" in parse(name).words}
    saved_kinds = {kind(name) for name in results if how.get(name) == "saves"}
    picks_by_test = any(how.get(name) == "saves" and parse(name).split == "test" for name in marked)
    curves = {name for name in how if how[name] not in ("final", "batches")}
    has_curve = not all(map(is_loss, marked & curves))

    def is_doubtful(name: str) -> bool:
        """`after_eval_acc` may be a training average, and a last `acc` be about the test data."""
        if "best" in parse(name).words and how.get(name) != "saves" and kind(name) in saved_kinds:
            return True
        if picks_by_test and (how.get(name) == "final" or "best" in parse(name).words):
            return True
        if is_held_out(name):
            return name not in marked or (has_curve and how.get(name) == "batches")
        if how.get(name) == "saves":
            return kind(name) in picking_kinds
        if how.get(name) == "validates":
            return kind(name) in validated_kinds
        is_vague = how.get(name) == "final" or parse(name).quantity in ("score", "")
        if is_reward(name) and not all(map(is_loss, marked)):  # It is the training's.
            return True
        return kind(name) in marked_kinds or (is_vague and bool(marked)) or picks_by_test

    def rank(name: str) -> tuple[int, ...]:
        found = parse(name)
        is_half_a_score = found.quantity in ("precision", "recall") and not {"@", "1"} & {
            *found.words
        }
        return (
            name.endswith("]"),  # One element of a printed array.
            is_doubtful(name),
            found.split == "test",
            how.get(name) != "saves",
            name not in declared,
            how.get(name) == "batches",
            how.get(name) != "saves" and kind(name) not in recorded_kinds,
            found.quantity in _LOSS_TERMS,
            found.quantity == "loss",
            not (is_held_out(name) or how.get(name) == "validates"),
            how.get(name) in ("final", "record") and found.split != "test",
            is_half_a_score or not _SECONDARY.isdisjoint(found.words),
            not is_headline(name),
            is_reward(name) and MEANS.isdisjoint(found.words),
            found.quantity not in _TASK_SCORES,
            found.certainty < LIKELY,
            found.quantity == "error" and found.qualifiers > 0,  # It may be one kind's count.
            found.quantity == "hit_rate" and "mrr" in marked_kinds,
        )

    def place(name: str) -> tuple[int, ...]:
        return order.get(name, len(order)), len(name)

    def plainness(name: str) -> tuple[int, ...]:
        found = parse(name)
        is_last_test = found.split == "test" and how.get(name) == "final"
        is_overall = is_last_test and not MEANS.isdisjoint(found.words)
        is_printed = name.startswith("printed/")
        return found.qualifiers, not is_last_test, not is_overall, is_printed, *place(name)

    # Of equals, the script names its main quantity first, but perhaps each class's before the mean.
    ranks = {name: rank(name) for name in results}
    least = min(ranks.values(), default=None)
    best = sorted((name for name in results if ranks[name] == least), key=place)
    return min((name for name in best if kind(name) == kind(best[0])), key=plainness, default=None)


def loss_column(names: Iterable[str]) -> str | None:
    """Return the name that says most plainly that it is the whole training loss, or any loss."""

    def rank(name: str) -> tuple[int, ...]:
        found = parse(name)
        is_part = not _WHOLE_LOSS.issuperset(found.words)
        is_minor_part = is_part and found.split != "train" and "total" not in found.words
        return is_held_out(name), is_part, is_minor_part, len(name)

    return min(filter(is_loss, names), key=rank, default=None)
