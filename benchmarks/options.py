"""The benchmarks' command lines. This imports nothing heavy, so any script can use it."""

import argparse


def parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def parse_parts(arguments, *parts):
    """The parsed options, whose `parts` are those of the functions that were named, or else all of them."""
    names = [part.__name__ for part in parts]
    # Before Python 3.12, `choices` refuses an empty list.
    arguments.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(names)}; by default, all")
    options = arguments.parse_intermixed_args()
    if unknown := [name for name in options.parts if name not in names]:
        arguments.error(f"the parts are {', '.join(names)}, not {unknown[0]!r}")
    options.parts = [part for part in parts if part.__name__ in (options.parts or names)]
    return options
