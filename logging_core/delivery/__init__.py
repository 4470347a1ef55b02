"""Getting rows to sinks.

Named sinks are imported late, through these two functions: finding entry points is slow, and most
runs have none.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from explog.logging_core.delivery.processes import Delivery
    from explog.logging_core.delivery.spec import SinkSpec


def parse_specs(texts: Sequence[str]) -> "list[SinkSpec]":
    if not texts:
        return []
    from explog.logging_core.delivery.spec import parse_all

    return parse_all(texts)


def deliver(locate: Callable[[], Path], specs: "list[SinkSpec]") -> "Delivery | None":
    """`locate` gives the log's present path, which the script may change during the import."""
    if not specs:
        return None
    from explog.logging_core.delivery.processes import Delivery

    return Delivery(locate(), specs)
