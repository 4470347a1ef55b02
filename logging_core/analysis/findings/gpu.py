"""Steps in which the GPU waits for the host: to launch its kernels, or after a synchronisation."""

from collections.abc import Iterator

from explog.logging_core.analysis.findings.finding import Finding, speedup
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import median
from explog.logging_core.analysis.units import duration
from explog.logging_core.log.format import GPU_IDLE, GPU_LEAD, GPU_SYNC

# The shares of a usual step from which the host limits it, and from which a wait is worth mending.
_HOST_BOUND = 0.5
_SYNC_BOUND = 0.2
# Kernels that a pass itself waits for look like idle time, so the GPU's use has a veto.
_BUSY_PERCENT = 85


def idle_gpu(run: Run) -> Iterator[Finding]:
    rows = run.steady.rows
    if GPU_IDLE not in rows.names:
        return
    step = median(run.steady.training_seconds())
    idle, waited, lead = (median(rows.numbers(name)) for name in (GPU_IDLE, GPU_SYNC, GPU_LEAD))
    if median(rows.numbers("sys/gpu_percent")) >= _BUSY_PERCENT or not step:
        return
    if min(idle, waited) >= _SYNC_BOUND * step:
        yield Finding(
            "sync_bound",
            f"A synchronisation in each step leaves the GPU idle for {idle / step:.0%} of it.",
            f"The host waits {duration(waited)} for the GPU, and the GPU then {duration(idle)} "
            f"for the host, in a {duration(step)} step.",
            "Call .item(), .cpu() and print on tensors less often, and copy batches with "
            "non_blocking=True from pinned memory.",
            speedup(step, min(idle, waited)),
        )
    elif idle >= _HOST_BOUND * step:
        yield Finding(
            "host_bound",
            f"The host limits the step: the GPU has caught up with it {min(idle / step, 1):.0%} "
            "of the time.",
            f"The host gets at most {duration(lead)} ahead in a {duration(step)} step, so kernels "
            "end as fast as they are launched.",
            'Use larger batches, a fused optimizer, or torch.compile(mode="reduce-overhead").',
        )
