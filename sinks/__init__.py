"""The built-in sinks. Each imports its back end only when it is used."""

from explog.sinks.stdout import StdoutSink
from explog.sinks.tensorboard import TensorBoardSink

__all__ = ["StdoutSink", "TensorBoardSink"]
