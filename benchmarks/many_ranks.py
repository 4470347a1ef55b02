"""Times `explog summarize` on 1,024 ranks of 10,000 steps, and on an eighth of them.

Run it with `python benchmarks/many_ranks.py`. It needs 2.5 GB in the temporary folder.
"""

import tempfile
from pathlib import Path

from summarize import SUMMARIZE, measure, write_run

STEPS = 10_000
# Far below any usual limit, and below the number of ranks.
OPEN_FILES = 64


def many_ranks(folder, world_size):
    """Return the cost of summarising that many ranks, with few files allowed to be open."""
    name = f"world{world_size}"
    for rank in range(world_size):
        path = folder / (f"{name}.rank{rank}.log" if rank else f"{name}.log")
        facts = {"rank": rank, "world_size": world_size, "host": f"node{rank // 8}"}
        write_run(path, STEPS, group={"job": name}, **facts)
    limited = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"]
    return measure({name: [*limited, *SUMMARIZE, folder / f"{name}.log"]}, repeats=1)[name]


def main():
    with tempfile.TemporaryDirectory() as folder:
        few, many = (many_ranks(Path(folder), world_size) for world_size in (128, 1024))
    print(f"128 ranks: {few.seconds:.1f} s, {few.peak_bytes / 1e9:.2f} GB")
    print(
        f"1,024 ranks: {many.seconds:.1f} s, {many.seconds / few.seconds:.1f} times as long for 8 "
        f"times the rows, {many.peak_bytes / 1e9:.2f} GB (target: under 1), "
        f"with at most {OPEN_FILES} open files"
    )


if __name__ == "__main__":
    main()
