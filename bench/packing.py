"""Pack the challenging cases of google/minimalloc, and compare each arena with the case's capacity.

python -m bench.packing path/to/minimalloc/benchmarks/challenging
"""

import argparse
import csv
import itertools
import statistics
import time
from pathlib import Path

from planner.memory.packing import Block, lower_bound, pack


def read_case(path: Path) -> list[Block]:
    with path.open(newline="") as file:
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]


def checked_height(blocks: list[Block], offsets: list[int]) -> int:
    boxes = [(start, end, offset, offset + size) for (start, end, size), offset in zip(blocks, offsets, strict=True)]
    for a, b in itertools.combinations(boxes, 2):
        if a[0] < b[1] and b[0] < a[1] and a[2] < b[3] and b[2] < a[3]:
            raise SystemExit(f"the packing is wrong: {a} overlaps {b}")
    return max(top for *_, top in boxes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds files named CASE.CAPACITY.csv")
    parser.add_argument("--seconds", type=float, default=10.0, help="for each case (default: 10)")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.*.csv"))
    if not paths:
        parser.error(f"{arguments.folder} has no file named CASE.CAPACITY.csv")

    print("Arenas as multiples of the capacity\ncase  blocks  lower bound  greedy  searched  CPU seconds")
    ratios = []
    for path in paths:
        name, capacity = path.name.split(".")[0], int(path.name.split(".")[1])
        blocks = read_case(path)
        greedy = checked_height(blocks, pack(blocks, 0)) / capacity
        started = time.process_time()
        offsets = pack(blocks, arguments.seconds)
        seconds = time.process_time() - started
        ratios.append(checked_height(blocks, offsets) / capacity)
        bound = lower_bound(blocks) / capacity
        print(
            f"{name:4}  {len(blocks):6}  {bound:11.3f}  {greedy:6.3f}  {ratios[-1]:8.3f}  {seconds:11.1f}", flush=True
        )
    print(f"mean {statistics.fmean(ratios):.3f}; {sum(ratio <= 1 for ratio in ratios)} of {len(ratios)} fit outright")


if __name__ == "__main__":
    main()
