"""A profile, for the terminal and for the report."""

from collections.abc import Iterator

from rich.text import Text

from explog.cli.views.terminal import LABEL_WIDTH, grid, labelled, shorten
from explog.logging_core.analysis.profile import Profile
from explog.logging_core.analysis.units import counted, duration, quantity
from explog.logging_core.log.format import printable

_ROWS_IN_TERMINAL = 5
_MOST_TYPES = 4
_LONGEST_TYPE = 22

HeadsAndRows = tuple[list[str], list[list[str]]]


def profile_lines(profile: Profile | None, width: int, everything: bool = False) -> list[Text]:
    if profile is None:
        return []
    lines = []
    for label, text in profile_statements(profile):
        lines += labelled(label, text, width)
    if profile.trace:  # It is not wrapped, so that it can be copied.
        lines.append(Text.assemble(("Trace".ljust(LABEL_WIDTH), "dim"), printable(profile.trace)))
    for heads, rows in profile_tables(profile, None if everything else _ROWS_IN_TERMINAL):
        lines += [Text(), *grid(heads, rows, width, left=[1] if heads[1] == "type" else [])]
    return lines


def profile_statements(profile: Profile) -> Iterator[tuple[str, str]]:
    clocks = {"cuda": "in the GPU's time", "host": "in the host's time"}
    clock = clocks.get(profile.clock or "", "without times: the profiler saw no kernels")
    yield "Profile", f"per step, from {counted(profile.steps, 'step')}, {clock}"
    parts, bound = ["none were counted"], "at least " if profile.flops_missing else ""
    if profile.flops_per_step:
        parts = [f"{bound}{_flops(profile.flops_per_step)} a step"]
    if profile.flops_per_sec:
        parts.append(f"{_flops(profile.flops_per_sec)}/s")
    if profile.mfu and profile.peak_flops_per_sec:
        parts.append(f"MFU {bound}{profile.mfu:.1%} of {_flops(profile.peak_flops_per_sec)}/s")
    elif profile.flops_per_sec and profile.clock == "cuda":
        parts.append("for MFU, set EXPLOG_PEAK_TFLOPS")
    yield "FLOPs", " · ".join(parts)
    if profile.flops_missing:
        yield "Not counted", ", ".join(profile.flops_missing)
    if len(kinds := profile.layer_types) > 1 and (total := sum(kinds.values())):
        shares = [f"{kind} {time / total:.0%}" for kind, time in kinds.items()]
        yield "By type", " · ".join(shares[:_MOST_TYPES])


def profile_tables(profile: Profile, most: int | None) -> Iterator[HeadsAndRows]:
    if total := sum(profile.layer_types.values()):
        rows = [
            [
                layer.name.ljust(LABEL_WIDTH - 2),
                shorten(layer.type, _LONGEST_TYPE),
                f"{(layer.forward + layer.backward) / total:.1%}",
                *map(duration, (layer.forward, layer.backward)),
            ]
            for layer in profile.layers[:most]
        ]
        yield ["Layer", "type", "share", "forward", "backward"], rows
    for head, operators in (("Operator", profile.operators), ("Transfer", profile.transfers)):
        if operators:
            rows = [[op.name, quantity(op.calls), duration(op.seconds)] for op in operators[:most]]
            yield [head, "calls", "per step"], rows


def _flops(count: float) -> str:
    for scale, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= scale:
            return f"{quantity(count / scale)} {prefix}FLOP"
    return f"{quantity(count)} FLOP"
