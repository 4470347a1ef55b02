"""The events of format 1, each declared once. docs/log-format.md describes them to users.

Writers are held to these types by mypy. A log may have been edited, so the reader passes each event
through `checked`, and all that reads its result can rely on them.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypedDict, TypeVar, cast, get_args, get_origin, is_typeddict

T = TypeVar("T")

MAX_SCORES = 32
"""How many columns the facts `after_eval` and `scores` tell of."""


class Hardware(TypedDict, total=False):
    system: str
    cpus: int | None
    memory: float
    gpu: str


class Loader(TypedDict, total=False):
    num_workers: int
    batch_size: int | None
    pin_memory: bool
    persistent_workers: bool


class Data(TypedDict, total=False):
    """A file or folder that a setting names, as it was at the first step."""

    bytes: int | None
    checksum: int
    is_whole: bool
    """Whether the checksum is of all its bytes."""
    modified: float


class Facts(TypedDict, total=False):
    """The fields of line 1, `segment` and `evaluation`. A `facts` event adds to them."""

    # Which run it is.
    format: int
    name: str
    experiment_id: str
    command: list[str]
    args: dict[str, Any]
    source: str
    """The other tool whose log this was read from."""
    tags: list[str]
    tag_changes: dict[str, bool]
    note: str

    # Where and when it ran.
    start_time: float
    elapsed: float
    """The cumulative time at which this segment began."""
    host: str
    versions: dict[str, str]
    hardware: Hardware
    memory_limit: float | None
    git: dict[str, Any] | None
    folder: str
    snapshot: bool
    job_command: list[str] | None
    import_path: list[str] | None
    rank: int
    world_size: int
    supervisor: str
    group: dict[str, Any]
    pool_worker: bool | None
    training: int
    """Which of its process's folds or trials it is, from the second on."""

    # What it trained, and how that was measured.
    device: str
    clock: str
    model_gpus: int
    models: list[dict[str, Any]]
    optimizers: list[dict[str, Any]]
    seeds: list[int]
    """What the script had seeded torch with, at the first update of each optimizer."""
    constants: dict[str, Any] | None
    """The settings that stand in the script's code."""
    data: dict[str, Data] | None
    """By the key of the setting that names it."""
    loader: Loader
    losses: dict[str, str]
    """The models that each optimizer's loss column trains."""
    steps_by: str
    samples_by: str
    tokens_by: str
    partial: list[str] | None
    """Those of `samples` and `tokens` that only some steps have."""
    rl_signs: list[str]
    goals: dict[str, str]
    """`min` or `max`, for each metric of which the script has said which way is better."""
    monitor: str
    """The metric by which the script keeps its best weights."""
    after_eval: list[str] | None
    """The columns of scores that name no split, and only ever follow an evaluation."""
    scores: dict[str, str] | None
    """The first scores, in the script's order. Each is one that it `saves` its weights by, one that
    it `validates` by, one whose way is `guessed` from a variable's name, another `curve`, the
    `record` so far, a `final` figure, or that of an evaluation's `batches`."""
    tables: list[str]
    """The tables and logs that the script has written, which are thus no runs of their own."""
    joined: bool
    """Whether a `ModelTrainerLog` writes the rows."""
    notes: list[str]
    out_of_memory: dict[str, int | None]
    profile: dict[str, Any]
    profiled_steps: list[int]


class Survived(TypedDict, total=False):
    signal: str
    step: int


class Ending(TypedDict, total=False):
    """`exit`, which the training process writes as it shuts down, and `end`, the last word."""

    status: str
    exit_code: int | None
    elapsed: float
    signal: str | None
    error: str | None
    traceback: str
    survived: Survived
    """A signal that the script handled, and after which it trained on."""
    order: int
    """0 for the first rank to stop."""
    stopped_on: str


class Checkpoint(TypedDict, total=False):
    path: str
    step: int
    bytes: int
    checksum: int
    tensors_checksum: int
    """Of a safetensors file, whose end may be that of any other with the same frozen weights."""
    fingerprints: list[float]
    """By which its weights are known again."""
    renamed_from: str


class Resume(TypedDict, total=False):
    step: int
    inputs: float
    checkpoint: str


class Place(TypedDict, total=False):
    file: str
    line: int
    function: str
    samples: int
    inside: str
    """The library's function that the line had called."""


class Stall(TypedDict, total=False):
    step: int
    seconds: float
    elapsed: float
    phase: str
    location: Place | None
    in_worker: bool
    holds_gil: bool


BUG_KINDS = (
    *("stale_gradients", "untrained_parameters", "stuck_weights", "double_softmax", "eval_mode"),
    *("train_mode", "scaled_clipping", "broken_schedule", "same_order", "same_data"),
    "ranks_differ",
)


class Bug(TypedDict, total=False):
    """The evidence of a silent training bug."""

    kind: str
    cause: str
    step: int
    location: Place | None
    names: list[str]
    details: dict[str, Any]


class Replica(TypedDict, total=False):
    """What one rank has measured of a model under DDP or FSDP, to compare with the other ranks."""

    model: str
    group: list[int]
    """The first and the last of the ranks that share the model, and their number."""
    update: int
    step: int
    location: Place | None
    names: list[str]
    weights: list[float]
    inputs: float


class Guess(TypedDict, total=False):
    """The model has lately given all samples the same answer. Without a step, it no longer does."""

    step: int
    outputs: str
    """They were the `same`, or `close` to that, or only all of `one_class`."""


class Layer(TypedDict, total=False):
    name: str
    type: str
    samples: int


class Samples(TypedDict, total=False):
    """Where a phase's stack samples fell."""

    samples: int
    places: list[Place]
    layers: list[Layer]


class Hotspots(Samples, total=False):
    """Its own samples are those of the phase `other`."""

    phases: dict[str, Samples]
    timers: dict[str, str]
    """The phase inside which each timer ran."""


class Media(TypedDict, total=False):
    name: str
    kind: str
    step: int
    number: int
    """Its place in its series, which thinning goes by."""
    index: int
    """Its place among those of its series at this step."""
    time: float
    caption: str
    saved: bool
    file: str
    value: Any
    """A text or a `MediaValue`. It is long, and so is checked only by those who use it."""


class MediaValue(TypedDict, total=False):
    """A histogram or a table."""

    edges: list[float]
    counts: list[float]
    columns: list[str]
    rows: list[list[Any]]


class Thinned(TypedDict, total=False):
    name: str
    every: int


class Lost(TypedDict, total=False):
    rows: int


# An `alert` has the fields of a finding, and `row` and `damage` stand for bytes of the log.

_UNFIT: Any = object()


def checked(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Return the fields without the values that have not the declared type. Unknown fields stay."""
    return cast(T, _checker(cast(Any, kind))(fields))


@cache
def _checker(kind: Any) -> Callable[[Any], Any]:
    """Return a function that gives the part of a value that is of this type, or `_UNFIT`."""
    origin, parts = get_origin(kind), [_checker(part) for part in get_args(kind)]
    if is_typeddict(kind):
        known = {name: _checker(field) for name, field in kind.__annotations__.items()}
        return lambda value: _mapped(value, lambda name: known.get(name, _checker(Any)))
    if origin is dict:
        return lambda value: _mapped(value, lambda _: parts[1])
    if origin is list:
        return lambda value: (
            [item for item in map(parts[0], value) if item is not _UNFIT]
            if isinstance(value, list)
            else _UNFIT
        )
    if NoneType in get_args(kind) or origin is UnionType:  # Always `X | None`.
        return lambda value: None if value is None else parts[0](value)
    if kind in (int, float):
        return lambda value: _number(value, kind)
    return lambda value: value if kind is Any or isinstance(value, kind) else _UNFIT


def _mapped(value: Any, checker_of: Callable[[str], Callable[[Any], Any]]) -> Any:
    if not isinstance(value, Mapping):
        return _UNFIT
    fitted = ((name, checker_of(name)(field)) for name, field in value.items())
    return {name: field for name, field in fitted if field is not _UNFIT}


def _number(value: Any, kind: type) -> Any:
    if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        return _UNFIT
    return int(value) if kind is int else value
