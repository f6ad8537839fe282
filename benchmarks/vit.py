"""The GFormer paper's ViT shape with its mix, on random weights; and a real ViT converted at 384 pixels.

About 3 and 7 minutes. The second needs TWINYOKE_DATA's images/.
"""

import copy

import torch
from harness import check, data_file, duration, median_times, row, speed_row, start, verdict
from options import parse_parts, parser
from transformers import AutoImageProcessor, ViTConfig, ViTForImageClassification

from twinyoke.attention import Full, Linear, Window
from twinyoke.models import apply, convert
from twinyoke.models.costs import work_share
from twinyoke.models.evaluate.examples import Feeder
from twinyoke.models.evaluate.tasks import measure
from twinyoke.models.progress import Progress
from twinyoke.models.saving import plan_of
from twinyoke.models.tasks.classes import Classifier
from twinyoke.models.tasks.task import MAIN, ExampleSet

REAL = "google/vit-base-patch16-224"


@torch.no_grad()
def shape():
    config = ViTConfig(hidden_size=1024, num_attention_heads=16, intermediate_size=4096, image_size=1024)
    stock, pixels = ViTForImageClassification(config).eval(), torch.randn(1, 3, 1024, 1024)
    assert stock.config._attn_implementation == "sdpa"
    ours, small = apply(copy.deepcopy(stock), Full()), pixels[..., :384, :384]
    check(ours(small).logits, stock(small, interpolate_pos_encoding=True).logits, 1e-4)
    apply(ours, [Window(128)] * 4 + [Linear(features=64)] * 12)(small)
    times = median_times([lambda model=model: model(pixels) for model in (stock, ours)], 3, False)
    speed_row("The paper's ViT with its mix, 4096 patches", "stock transformers with SDPA", *times, 1.9)


def real():
    paths = sorted(data_file("images/000_tench.jpg").parent.glob("*.jpg"))
    given, unseen = paths[::3], [path for number, path in enumerate(paths) if number % 3]
    model = ViTForImageClassification.from_pretrained(REAL)
    processor = AutoImageProcessor.from_pretrained(REAL, size={"height": 384, "width": 384})
    convert(model, processor, given, max_loss=1.4)
    labels = [int(path.name.partition("_")[0]) for path in unseen]
    variants, feeder = {"before": None, "after": plan_of(model)}, Feeder(processor, model.config)
    examples = ExampleSet({MAIN: unseen}, labels)
    before, after = measure(model, variants, Classifier(feeder), examples, Progress()).values()
    share, count = work_share(model, plan_of(model), 577), len(unseen)
    lost = 100 * (before.right - after.right) / count
    row(
        f"ViT-base at 384 pixels, top-1 on {count} unseen images",
        "the original",
        *(f"{side.right / count:.1%}" for side in (before, after)),
        f"{0 - lost:+.1f} points",
        verdict("within 1.4", lost > 1.4),
        f"{count - after.agreeing} predictions changed; {share:.0%} of the attention scores",
    )
    times = before.seconds, after.seconds
    row("Its time for an image", "the original", *map(duration, times), f"{times[0] / times[1]:.2f}x", "", "")


if __name__ == "__main__":
    options = parse_parts(parser(__doc__), shape, real)
    start()
    for part in options.parts:
        part()
