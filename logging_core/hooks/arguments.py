"""The script's arguments, as argparse or click parsed them."""

import re
import sys
import weakref
from collections.abc import Container, Sequence
from types import FrameType
from typing import Any

from explog.logging_core.dynamo import dynamo_skip_recursive
from explog.logging_core.guard import Guard, muted, say
from explog.logging_core.hooks.columns import Report
from explog.logging_core.hooks.taps import Depth, Function, Tap
from explog.logging_core.masking import hidden, mask_command, secret_options, takes_secret
from explog.logging_core.patching import Patches


def install(patches: Patches, report: Report, taken: Sequence[str]) -> None:
    """Call `report` with the result of each parse of the command line, which it must mask by name.

    `taken` are the options, such as `--name`, that explog took from after the script.
    """
    tap = Tap(patches, "the script's arguments are not captured")
    parsers = _Parsers(tap.guard, report, taken)
    for method in ("parse_known_args", "parse_known_intermixed_args"):
        tap.wrap("argparse", f"ArgumentParser.{method}", parsers.wrap_argparse)
    for click in ("click.core", "typer._click.core"):  # Typer has a copy of its own.
        tap.wrap(click, "Command.parse_args", parsers.wrap_click)


class _Parsing(Depth):
    command_line = False
    """Whether the outermost parser at work was given the command line."""


class _Parsers:
    def __init__(self, guard: Guard, report: Report, taken: Sequence[str]) -> None:
        self._guard = guard
        self._report = report
        self._taken = list(taken)
        self._parsing = _Parsing()
        self._left_over: list[str] | None = None
        self._click_roots: weakref.WeakSet[Any] = weakref.WeakSet()

    def wrap_argparse(self, original: Function) -> Function:
        parsing = self._parsing

        def parse(parser: Any, /, args: Any = None, namespace: Any = None) -> Any:
            self._before_argparse(parser, args)
            parsing.depth += 1  # A subcommand's values end up in the outermost result.
            try:
                result = original(parser, args, namespace)
            finally:
                parsing.depth -= 1
            self._after_argparse(result)
            return result

        return parse

    @dynamo_skip_recursive
    def _before_argparse(self, parser: Any, args: Any) -> None:
        with self._guard:
            if not self._parsing.depth:
                self._parsing.command_line = self._is_command_line(args)
            if self._parsing.command_line:
                options = parser._option_string_actions
                self._warn_of_clash(options)
                with_value = {o: action for o, action in options.items() if action.nargs != 0}
                _add_secrets([o for o, action in with_value.items() if takes_secret(action.dest)])

    @dynamo_skip_recursive
    def _after_argparse(self, result: Any) -> None:
        if self._parsing.command_line and not self._parsing.depth:
            with self._guard:
                self._left_over = result[1]
                if not hasattr(result[0], "hydra_help"):  # Hydra's config comes with its job.
                    self._report(dict(vars(result[0])))

    def wrap_click(self, original: Function) -> Function:
        def parse_args(command: Any, /, ctx: Any, args: Any) -> Any:
            self._before_click(command, ctx, args)
            rest = original(command, ctx, args)
            self._after_click(command, ctx)
            return rest

        return parse_args

    @dynamo_skip_recursive
    def _before_click(self, command: Any, context: Any, args: Any) -> None:
        with self._guard:
            if context.parent is None and self._is_command_line(args):
                self._click_roots.add(context)
            if context.find_root() in self._click_roots:
                self._warn_of_clash([option for each in command.params for option in each.opts])
                for parameter in filter(_is_secret, command.params):
                    if not getattr(parameter, "is_flag", False):
                        _add_secrets(parameter.opts)

    @dynamo_skip_recursive
    def _after_click(self, command: Any, context: Any) -> None:
        with self._guard:
            if context.params and context.find_root() in self._click_roots:
                secret = {parameter.name for parameter in filter(_is_secret, command.params)}
                self._report(
                    {k: hidden(v) if k in secret else v for k, v in context.params.items()}
                )

    def _is_command_line(self, args: Any) -> bool:
        """Tell the command line, or what an earlier parser left of it, from other words."""
        if muted.depth or self._guard.failed:
            return False
        if not isinstance(args, list | tuple):
            return args is None
        words, given = list(args), sys.argv[1:]
        if not words:
            # Parsing nothing is also the way to ask a parser for its defaults.
            return args is self._left_over or not (given or _called_by_library())
        # Scripts put a file's options before the command line, or take a subcommand off it.
        shared = min(len(words), len(given))
        return words == self._left_over or (shared > 0 and words[-shared:] == given[-shared:])

    def _warn_of_clash(self, options: Container[str]) -> None:
        for option in [option for option in self._taken if option in options]:
            self._taken.remove(option)
            say(
                f"{option} went to explog, but the script has that option too; to give it to "
                f"the script, put it after --, as in: explog run SCRIPT -- {option} VALUE"
            )


def _add_secrets(options: list[str]) -> None:
    """Learn what these options are given before the parse, which may fail."""
    if options:
        secret_options.update(options)
        mask_command(sys.argv)


def _is_secret(parameter: Any) -> bool:
    return getattr(parameter, "hide_input", False) or takes_secret(parameter.name or "")


def _called_by_library() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and re.match(
        r"(argparse|click|typer|explog)\b", frame.f_globals.get("__name__", "")
    ):
        frame = frame.f_back
    return frame is not None and bool(re.search("(site|dist)-packages", frame.f_code.co_filename))
