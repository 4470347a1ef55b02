"""A progress bar for reading many ranks."""

import sys
from collections.abc import Iterable
from pathlib import Path

from explog.cli.views.terminal import console_for
from explog.logging_core.analysis.loading import load
from explog.logging_core.analysis.run import Run

# Fewer files than this are read before a bar could be.
_MANY_RANKS = 16


def load_with_progress(path: Path) -> Run:
    """Load a run, with a bar on stderr if that is a terminal."""
    return load(path, _track)


def _track(ranks: list[int]) -> Iterable[int]:
    if len(ranks) < _MANY_RANKS or not sys.stderr.isatty():
        return ranks
    from rich.progress import track  # Short runs do not pay for this import.

    return track(ranks, "Reading ranks", console=console_for(sys.stderr), transient=True)
