"""`explog tag`."""

from collections.abc import Sequence
from pathlib import Path

import click

from explog.cli.log_path import LOG, own_files
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.log.disk import append_after_whole_line
from explog.logging_core.log.entries import Event
from explog.logging_core.log.format import MAX_TEXT_LENGTH, encode_event, printable
from explog.logging_core.log.paths import checked_tags
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.masking import scrub


@click.command()
@click.argument("logs", metavar="LOG...", type=LOG, nargs=-1, required=True)
@click.option("--add", "added", metavar="TAG", multiple=True, help="May be repeated.")
@click.option("--remove", "removed", metavar="TAG", multiple=True, help="May be repeated.")
@click.option("--note", metavar="TEXT", help="Replace the note; '' removes it.")
def command(
    logs: tuple[Path, ...], added: tuple[str, ...], removed: tuple[str, ...], note: str | None
) -> None:
    """Change the tags and the note of runs, also of live ones. Without options, print them."""
    for log in dict.fromkeys([own_files(log)[0] for log in logs]):
        info = annotate(log, added, removed, note)
        text = f"{log}: {', '.join(info.tags) or 'no tags'}"
        click.echo(printable(f"{text} ({kept})" if (kept := info.facts.get("note")) else text))


def annotate(log: Path, added: Sequence[str], removed: Sequence[str], note: str | None) -> RunInfo:
    """Change the log of rank 0, and return its events as they then are."""
    checked_tags(added)
    if len(note or "") > MAX_TEXT_LENGTH:
        raise UsageError(f"a note has at most {MAX_TEXT_LENGTH:,} characters")
    info = RunReader(log).skip_rows()
    facts: dict[str, object] = {}
    changes = dict.fromkeys(added, True) | dict.fromkeys(removed, False)
    if (tags := info.tags_after(changes)) != info.tags:
        facts |= {"tags": tags, "tag_changes": changes}
    if note is not None and scrub(note) != (info.facts.get("note") or ""):
        facts["note"] = scrub(note)
    if facts:
        _append(log, facts)
        info.add(Event("facts", facts))
    return info


def _append(log: Path, facts: dict[str, object]) -> None:
    try:
        append_after_whole_line(log.resolve(), encode_event({"event": "facts", **facts}))
    except OSError as error:
        raise LogError(
            f"cannot write {log} ({error.strerror}), so it is unchanged; mend that and try again"
        ) from None
