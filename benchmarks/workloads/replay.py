"""Sends a log to TensorBoard as one would without explog."""

import csv
import sys

from torch.utils.tensorboard import SummaryWriter

with open(sys.argv[1]) as file, SummaryWriter() as writer:
    for row in csv.DictReader(line for line in file if not line.startswith("#")):
        step = int(row.pop("cumulative_batch_count"))
        for key, cell in row.items():
            writer.add_scalar(key, float(cell), step)
