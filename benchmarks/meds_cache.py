"""Time and peak memory from a MEDS folder to the first batch, as it is and with ten times the subjects.

python benchmarks/meds_cache.py MEDS_FOLDER [--times 10]

Each measurement has a process of its own. Time leaves out the imports; memory includes them, and mapped pages too.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def measure(root, cache_dir):
    from lightning_ddpx.meds import MEDSDataModule

    start = time.perf_counter()
    data = MEDSDataModule(root, cache_dir=cache_dir)
    next(iter(data.train_dataloader()))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gib = peak / 2 ** (30 if sys.platform == "darwin" else 20)
    return sum(split["events"] for split in data.counts.values()), seconds, peak_gib


def multiply(root, target, times):
    """Copies of every subject, under new ids."""
    import polars as pl

    splits = pl.read_parquet(root / "metadata/subject_splits.parquet")
    stride = splits["subject_id"].max() - splits["subject_id"].min() + 1
    shifts = [pl.col("subject_id") + copy * stride for copy in range(times)]
    for name in ("data", "metadata"):
        (target / name).mkdir(parents=True)
    pl.concat(splits.with_columns(shift) for shift in shifts).write_parquet(target / "metadata/subject_splits.parquet")
    for number, path in enumerate(sorted((root / "data").rglob("*.parquet"))):
        shard = pl.read_parquet(path)
        for copy, shift in enumerate(shifts):
            shard.with_columns(shift).write_parquet(target / "data" / f"{copy}_{number}.parquet")


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--times", type=int, default=10)
    options = parser.parse_args()
    lines = ["| rows | first run | peak memory | from the cache |", "| --- | --- | --- | --- |"]
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(multiply, options.root, Path(scratch, "large"), options.times)
        for root in (options.root, Path(scratch, "large")):
            (rows, cold, peak), (_, warm, _) = (in_new_process(measure, root, Path(scratch, "cache")) for _ in range(2))
            lines.append(f"| {rows:,} | {cold:.1f} s | {peak:.2f} GiB | {warm:.1f} s |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
