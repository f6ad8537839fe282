"""One run. Worker processes import this module, as they cannot import a folder's __main__."""

import sys

import glue
import gpt
import images
import torch

PARTS = {"gpt": gpt, "glue": glue, "images": images}


def run(options, attention, seed):
    torch.set_num_threads(options.threads)
    scores = PARTS[options.part].run(options, attention, seed)
    print(
        attention, f"seed {seed}", {name: round(score, 2) for name, score in scores.items()}, file=sys.stderr
    )
    return scores
