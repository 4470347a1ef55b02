"""`explog run`."""

import os
import shlex
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from explog.cli.log_path import namesakes
from explog.cli.supervisor.alerts import KINDS, parse_kinds
from explog.cli.supervisor.child import Child
from explog.cli.supervisor.launch import launch_command, launch_module, launch_script, prepare
from explog.cli.supervisor.supervisor import Supervisor
from explog.logging_core.delivery import parse_specs
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import printable
from explog.logging_core.log.paths import home, located
from explog.logging_core.runs.endings import ending_of_status
from explog.logging_core.runs.settings import STALL_AFTER, Settings


class _Run(click.Command):
    """Notes whether `--` came before the words, which click does not tell."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        options = given[: len(given) - len(ctx.params.get("words") or ())]
        ctx.params["is_command"] = options[-1:] == ["--"]
        return rest


@click.command("run", cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--name", help="Write NAME.log. By default the log is named by script and time.")
@click.option("--sink", "sinks", metavar="SPEC", multiple=True, help="Send rows there too.")
@click.option(
    "--log-dir",
    type=click.Path(path_type=Path),
    default=home,
    help="The log's folder.  [default: $EXPLOG_DIR, or .]",
)
@click.option("--append", is_flag=True, help="Continue the log of that name, if there is one.")
@click.option("--python", metavar="PATH", help="The Python, or the venv, that runs the script.")
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="Log the named groups of this pattern from what the script prints.",
)
@click.option("--no-printed", is_flag=True, help="Take no metrics from what the script prints.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Label the run; may be repeated.")
@click.option("--no-snapshot", is_flag=True, help="Keep no sources, output or saved pictures.")
@click.option("--profile", is_flag=True, help="Profile a few steps, by layer and by operator.")
@click.option(
    "--stop-on",
    metavar="KIND,...",
    multiple=True,
    help=f"End the script at such a finding: {', '.join(KINDS)}.",
)
@click.option(
    "--stall-after",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    default=STALL_AFTER,
    help="The shortest pause that counts as a stall.  [default: 15]",
)
@click.argument(
    "words",
    metavar="SCRIPT [ARG]... | -- COMMAND...",
    nargs=-1,
    type=click.UNPROCESSED,
)
def command(
    name: str | None,
    sinks: tuple[str, ...],
    log_dir: Path,
    append: bool,
    python: str | None,
    no_printed: bool,
    no_snapshot: bool,
    stop_on: tuple[str, ...],
    words: tuple[str, ...],
    is_module: bool,
    is_command: bool,
    **options: Any,
) -> None:
    """Run a training script as `python` would, and log every step.

    \b
      explog run train.py --lr 0.1 --name exp1 --sink tensorboard
      explog run --name exp1 -m package.train --lr 0.1
      explog run --name exp1 -- torchrun --nproc-per-node 4 train.py

    After the script, --name and --sink are explog's and all else is the script's, as is everything
    after --. `explog sinks` lists the sinks.
    """
    if not words:
        raise UsageError("nothing to run; name a script, as in: explog run train.py --name exp1")
    own = {option for each in command.params for option in each.opts if option.startswith("--")}
    if name is not None:
        own.remove("--name")  # A second one is the script's.
    if is_module:
        launch = launch_module(words, own, python)
    else:
        launch = launch_command(words, python) if is_command else launch_script(words, own, python)
    name = dict(launch.taken).get("--name", name)
    if append and name is None:
        raise UsageError("--append needs --name, the log to continue")
    source = click.get_current_context().get_parameter_source("log_dir")
    if append and name and source is ParameterSource.DEFAULT:
        log_dir = _folder_to_continue(name, launch.command)
    specs = parse_specs([*sinks, *(value for option, value in launch.taken if option == "--sink")])
    kinds = parse_kinds(stop_on)
    options |= {"printed": not no_printed, "snapshot": not no_snapshot}
    settings = prepare(launch, name, log_dir, append, **options)
    with closing(Supervisor(settings, specs, sys.stderr)) as supervisor:
        status = _supervise(launch.command, supervisor, kinds)
    _end_as(status)


def _folder_to_continue(name: str, words: list[str]) -> Path:
    """Go to a run further below only for a checkpoint of it. A name alone may be used again."""
    if located(home() / f"{name}.log").exists() or not (logs := namesakes(name)):
        return home()
    from explog.logging_core.analysis.origins import checkpoints_at, origins_of

    paths = (Path(word.rpartition("=")[2]) for word in words if not word.endswith("="))
    files = [file for path in paths for file in checkpoints_at(path)]
    savers = {Path(origin.log).resolve() for origin in origins_of(files, logs)} if files else set()
    if len(own := [log for log in logs if log.resolve() in savers]) == 1:
        return own[0].parent
    say(f"this begins a new run; to continue {printable(logs[-1])}, give its folder as --log-dir")
    return home()


def _supervise(words: list[str], supervisor: Supervisor, stop_on: set[str]) -> int:
    say(f"running {_shown(supervisor.settings)}")
    supervisor.settings.share_secrets()
    child = Child(words, supervisor.settings.environment())
    supervisor.watch(child, stop_on)
    status = supervisor.end(child.wait(), child.signalled)
    with suppress(KeyboardInterrupt):
        try:
            child.allow_interrupt()
            supervisor.finish()
        finally:
            child.forbid_interrupt()
    return status


def _shown(settings: Settings) -> str:
    """Return the command up to the script. Only its parser knows which arguments are secrets."""
    count = len(settings.words[settings.first_argument :])
    more = f" with {count:,} argument{'s' * (count > 1)}" if count else ""
    return printable(shlex.join(settings.words[: settings.first_argument])) + more


def _end_as(status: int) -> NoReturn:
    """End as the command did, without the exit handlers and flushes that could change that."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if status == -signal.SIGINT:  # A shell ends its loop only if the command has died of Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(ending_of_status(status)["exit_code"] or 0)
