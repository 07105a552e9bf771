"""What it costs to fit and encode a table as it grows: `python benchmarks/table_files.py`."""

import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet


def write(path: Path, rows: int) -> None:
    draws = np.random.default_rng(0)
    columns = {f"x{i}": draws.normal(size=rows).round(4) for i in range(19)}
    table = pa.table(columns | {"kind": draws.choice(list("abcdef"), rows)})
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(table, path)


def prepare(path: Path, rows: int) -> None:
    from distsess.tasks.tabular import Tabular

    task = Tabular(train=path, target="x0", holdout=0)
    started = time.process_time()
    task.prepare()
    task.dataset("train")
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
    sizes = f"{path.stat().st_size >> 20} MB | {seconds:.1f} s | {peak.ru_maxrss >> 10} MB"
    print(f"| {path.suffix[1:]}, {rows:,} rows | {sizes} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTSESS_CACHE"] = folder
        for suffix, rows in [("csv", 10**5), ("csv", 10**6), ("parquet", 10**6)]:
            for step in (write, prepare):  # each in a process of its own, for a true peak
                arguments = Path(folder, f"{rows}.{suffix}"), rows
                process = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
                process.start()
                process.join()
