"""`explog compare`."""

import json
import sys
from pathlib import Path

import click

from explog.cli.log_path import LOG
from explog.cli.views.comparison import comparison_lines
from explog.cli.views.progress import load_with_progress
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis.comparison import compare, gate
from explog.logging_core.analysis.summary import as_json
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import printable

_GATE_HELP = "Exit 1 if throughput is clearly more than PERCENT lower, or cannot be judged."
_GATE_MESSAGES = {
    "passed": "the gate passed: {0.name} is at most {1:g}% lower in throughput",
    "failed": "the gate failed: {0.name} is more than {1:g}% lower in throughput",
    "unclear": "the gate passed, but {0.name} may be over {1:g}% lower; longer runs would tell",
    "unjudged": "the gate cannot be judged, and so fails. {2}",
}


@click.command()
@click.argument("base", type=LOG)
@click.argument("other", type=LOG, nargs=-1, required=True)
@click.option("--json", "json_output", is_flag=True, help="Print strict JSON, for programs.")
@click.option("--fail-if-slower", "percent", type=float, metavar="PERCENT", help=_GATE_HELP)
def command(base: Path, other: tuple[Path, ...], json_output: bool, percent: float | None) -> None:
    """Set runs side by side, and say how much faster or slower than BASE each is."""
    if percent is not None and not 0 <= percent < 100:
        raise UsageError(f"--fail-if-slower takes a percentage from 0 to below 100, not {percent}")
    runs, changes = compare(map(load_with_progress, (base, *other)))
    gates = [] if percent is None else [gate(change, percent) for change in changes]
    if json_output:
        fields = as_json({"runs": runs, "changes": changes, "gates": gates})
        click.echo(json.dumps(fields, indent=2, allow_nan=False))
    else:
        console = console_for(sys.stdout)
        show(console, comparison_lines(runs, changes, console.width))
    for change, result in zip(changes, gates, strict=False):
        why = change.unfinished or change.sentence
        say(printable(_GATE_MESSAGES[result].format(change, percent, why)))
    sys.exit(int("failed" in gates or "unjudged" in gates))
