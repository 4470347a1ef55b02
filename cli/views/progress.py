"""A progress bar for reading many ranks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from explog.cli.views.terminal import console_for

# Fewer files than this are read before a bar could be.
_MANY_RANKS = 16


@contextmanager
def rank_progress() -> Iterator[Callable[[int, int], None]]:
    """Give the callback that `load` takes. It draws on stderr, if that is a terminal."""
    with ExitStack() as stack:
        bars = []

        def update(done: int, total: int) -> None:
            if done == 1 and total >= _MANY_RANKS and sys.stderr.isatty():
                from rich.progress import Progress  # Short runs do not pay for this import.

                bar = Progress(console=console_for(sys.stderr), transient=True)
                bars.append((stack.enter_context(bar), bar.add_task("Reading ranks", total=total)))
            for bar, task in bars:
                bar.update(task, completed=done)

        yield update
