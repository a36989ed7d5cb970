"""Loads CSV files with eagerly and with pandas, in one process.

    python benchmarks/tables.py [--rows 500000] [--rounds 5]

The readers take turns, and each time is the best of the rounds. Every round reads a new copy of the file.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import eagerly as eg


def cases(rows):
    """Each is a name, a frame, how pandas writes and reads it, and whether it is all numbers."""
    rng = np.random.default_rng(0)
    floats = pd.DataFrame(rng.normal(size=(rows, 8)).round(6)).add_prefix("x")
    mixed = pd.DataFrame(
        {
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, rows), "s"),
            "city": rng.choice(["Oslo", "Washington, DC", "Rome"], rows),
            "count": rng.integers(0, 1000, rows),
            "price": floats.x0,
        }
    )
    yield "floats", floats, {}, True
    yield "integers", (floats * 1000).astype(int), {}, True
    yield "floats with gaps", floats.mask(floats > 1.5), {}, True
    yield "decimal commas", floats, {"sep": ";", "decimal": ","}, True
    yield "784 columns", pd.DataFrame(rng.integers(0, 256, (rows // 100, 784))).add_prefix("x"), {}, True
    yield "times, quoted text, numbers", mixed, {}, False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, frame, style, is_numeric in cases(arguments.rows):
        dates = None if is_numeric else ["when"]
        readers = {
            "pandas": lambda path, style=style, dates=dates: pd.read_csv(path, parse_dates=dates, **style),
            "load_table": eg.io.load_table,
            **({"load": lambda path: eg.io.load(path, missing=np.nan).numpy()} if is_numeric else {}),
        }
        best = dict.fromkeys(readers, np.inf)
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(original := Path(folder, "table.csv"), index=False, **style)
            for turn in range(arguments.rounds):
                path = shutil.copy(original, Path(folder, f"{turn}.csv"))
                for reader, read in readers.items():
                    start = time.perf_counter()
                    read(path)
                    best[reader] = min(best[reader], time.perf_counter() - start)
        print(
            f"{name}:", ", ".join(f"{each} {took:.3f} s ({took / best['pandas']:.2f})" for each, took in best.items())
        )


if __name__ == "__main__":
    main()
