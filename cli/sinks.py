"""`explog sinks`"""

import inspect
import re
from pathlib import Path

import click

from explog.logging_core.delivery.spec import (
    REQUIRED,
    Option,
    installed_sinks,
    load_class,
    options_of,
)
from explog.logging_core.errors import UsageError


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME | module:Class | file.py:Class]...")
def command(names: tuple[str, ...]) -> None:
    """List the sinks and their options."""
    installed, page = installed_sinks(), click.HelpFormatter()
    for name in names or installed:
        with page.section(name):
            try:
                cls = load_class(installed.get(name, name), Path.cwd())
            except UsageError as error:
                if names:
                    raise
                page.write_text(str(error))  # One broken plug-in must not hide the others.
                continue
            doc = inspect.cleandoc(cls.__doc__ or "")
            page.write_text(doc.split("\n\n")[0])
            page.write_paragraph()
            if options := options_of(cls):
                page.write_dl([(key, _help(key, option, doc)) for key, option in options.items()])
    click.echo(f"{page.getvalue()}\nUse one with --sink NAME[:key=value,...].")


def _help(key: str, option: Option, doc: str) -> str:
    note = option.describe()
    if option.default is REQUIRED:
        note += "; required"
    elif option.default not in (None, (), []):
        note += f"; default {option.default}"
    meaning = re.search(rf"^( +){re.escape(key)}: (.*(?:\n\1 +.*)*)", doc, re.MULTILINE)
    return " ".join([*(meaning[2].split() if meaning else ()), f"[{note}]"])
