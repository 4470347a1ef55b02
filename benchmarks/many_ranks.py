"""Times `explog summarize` on 1,024 ranks of 10,000 steps, and on an eighth of them.

Run it with `python benchmarks/many_ranks.py`. It needs 2.5 GB in the temporary folder.
"""

import tempfile
from pathlib import Path

from figures import EXPLOG, cost_of
from generated import write_run

STEPS = 10_000
# Far below any usual limit, and below the number of ranks.
OPEN_FILES = 64


def many_ranks(folder, world_size):
    """Return the seconds and bytes that a summary takes, with few files allowed to be open."""
    name = f"world{world_size}"
    for rank in range(world_size):
        path = folder / (f"{name}.rank{rank}.log" if rank else f"{name}.log")
        facts = {"rank": rank, "world_size": world_size, "host": f"node{rank // 8}"}
        write_run(path, STEPS, group={"job": name}, **facts)
    limited = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"]
    return cost_of([*limited, EXPLOG, "summarize", folder / f"{name}.log"])


def main():
    with tempfile.TemporaryDirectory() as folder:
        (few, few_bytes), (many, many_bytes) = (many_ranks(Path(folder), n) for n in (128, 1024))
    print(f"128 ranks: {few:.1f} s, {few_bytes / 1e9:.2f} GB")
    print(
        f"1,024 ranks: {many:.1f} s, {many / few:.1f} times as long for 8 "
        f"times the rows, {many_bytes / 1e9:.2f} GB (target: under 1), "
        f"with at most {OPEN_FILES} open files"
    )


if __name__ == "__main__":
    main()
