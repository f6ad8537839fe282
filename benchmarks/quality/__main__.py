"""The GFormer paper's comparison of quality: softmax, Performer, Big Bird and its mix, trained alike.

    python benchmarks/quality {gpt,glue,images} [options]

The defaults suit 2 cores, and read TWINYOKE_DATA. docs/models/quality.md has the paper's sizes.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from mechanisms import NAMES
from runs import PARTS, run


def parse():
    data = Path(os.environ.get("TWINYOKE_DATA", "$TWINYOKE_DATA"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, part in PARTS.items():
        subparser = parts.add_parser(name, description=part.__doc__)

        def option(flag, default, meaning, subparser=subparser, **more):
            example = default[0] if isinstance(default, list) else default
            more = {"type": type(example), "nargs": "+" if isinstance(default, list) else None} | more
            subparser.add_argument(flag, default=default, help=f"{meaning} (%(default)s)", **more)

        part.add_options(option, data)
        option("--features", 64, "random features of a linear head")
        option("--attention", list(NAMES), "which to compare", choices=NAMES)
        option("--seeds", 3, "runs of each")
        option("--jobs", 2, "runs at a time, which share the cores")
        option("--device", "cpu", "a torch device")
    return parser.parse_args()


def spread(values):
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"


def main():
    options = parse()
    options.threads = max(1, torch.get_num_threads() // options.jobs)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {
            attention: [pool.submit(run, options, attention, seed) for seed in range(options.seeds)]
            for attention in options.attention
        }
        results = {attention: [future.result() for future in futures] for attention, futures in runs.items()}
    columns = list(results[options.attention[0]][0])
    print(f"Measured: the mean ± the standard deviation of {options.seeds} seeds.\n")
    print(f"| Attention | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for attention, scores in results.items():
        print(f"| {attention} | {' | '.join(spread([seed[name] for seed in scores]) for name in columns)} |")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
