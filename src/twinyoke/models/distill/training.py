"""Train learned features, and adapters if asked, for a set time. See docs/models/distilling.md."""

import copy
import dataclasses
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from twinyoke.headplan.kinds import Full, Head, Linear, Window
from twinyoke.headplan.plan import Distilled, ModelPlan

from ..evaluate.probe_kinds import SCORING_KINDS
from ..evaluate.probes import probe_samples
from ..evaluate.running import final_hidden
from ..evaluate.sample import Sample
from ..families import head_counts, layers_of
from ..integration import install
from ..learned import Learned, new_adapters, tensors_of
from ..progress import Progress
from ..search.candidates import Candidates, exact_plan
from ..search.language import LanguageSearch, windows_for
from . import imitation
from .checkpoint import Checkpoint
from .imitation import TrialMap

FEATURES = 16
"""Twice as many leave about a twentieth less error, for twice the work."""
MAX_MINUTES = 7 * 24 * 60
MAX_RANK = 256
TRAINING_TOKENS = 1 << 21
"""The most tokens to cut from the text for training."""

_HEADS_RATE, _ADAPTERS_RATE, _RETUNING_RATE = 0.025, 1e-3, 0.004
_HEADS_SHARE = 0.35
"""The share of the time for training heads, when there are adapters to train as well."""
_MOST_SLOWING = 4
"""A step is charged its wall time, but at most this many times its processor time or the last step's time,
whichever is longer. So a process that is suspended does not use up its minutes."""


@dataclass(frozen=True)
class Training:
    minutes: float
    rank: int = 0
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.minutes, Real) and 0 < self.minutes <= MAX_MINUTES):
            raise ValueError(
                f"distilling takes above 0 and up to {MAX_MINUTES} minutes, not {self.minutes!r}"
            )
        if not (isinstance(self.rank, Integral) and 0 <= self.rank <= MAX_RANK):
            raise ValueError(f"the adapters' rank must be from 0 to {MAX_RANK}, not {self.rank!r}")


def training_for(minutes: float | None, rank: int, checkpoint: Path | None) -> Training | None:
    if minutes is None and rank:
        raise ValueError("adapters are trained by distilling: give its minutes as well as their rank")
    return None if minutes is None else Training(minutes, rank, checkpoint)


def _digest(tensors: Sequence[Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


class _Stage:
    """An optimiser and a clock, both kept in the checkpoint."""

    def __init__(self, name: str, groups: dict[float, Learned], checkpoint: Checkpoint) -> None:
        """`groups` has modules by their highest learning rate."""
        self._name, self._checkpoint = name, checkpoint
        self._modules = {place: module for group in groups.values() for place, module in group.items()}
        self._weights = [weight for module in self._modules.values() for weight in module.parameters()]
        self._optimiser = torch.optim.Adam(
            [
                {
                    "params": [weight for module in group.values() for weight in module.parameters()],
                    "peak": peak,
                }
                for peak, group in groups.items()
            ],
            betas=(0.9, 0.95),
        )
        self.steps, self.seconds, self._last_seconds = 0, 0.0, 0.0
        saved = checkpoint.tensors
        if f"{name}/clock" in saved:
            steps, self.seconds, self._last_seconds = saved[f"{name}/clock"].tolist()
            self.steps = int(steps)
            state: dict[int, dict[str, Tensor]] = {}
            for key in saved:
                if key.startswith(f"{name}/adam/"):
                    number, field = key.split("/")[2:]
                    state.setdefault(int(number), {})[field] = saved[key].clone()
            self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
            for key, tensor in tensors_of(self._modules).items():
                tensor.copy_(saved[f"{name}/weights/{key}"])

    def descend(self, loss: float) -> None:
        """Take an optimiser step with the gradients that the weights hold."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if not math.isfinite(loss + float(torch.nn.utils.get_total_norm(gradients))):
            path = self._checkpoint.path
            kept = f"; the last good checkpoint stays at {path}" if path and path.exists() else ""
            raise ValueError(
                f"distilling stopped at step {self.steps + 1}, as the loss or its gradient is not finite. "
                f"The model's weights may be damaged, or it may need float32{kept}"
            )
        self._optimiser.step()
        self._optimiser.zero_grad()

    def run(self, seconds: float, step: Callable[[], str], title: str, progress: Progress) -> None:
        """At least one step in all, and no other that is likely to end late. `step` returns a remark."""
        progress.start(title)
        while self.steps == 0 or self.seconds + 1.2 * self._last_seconds < seconds:
            start = time.monotonic(), time.process_time()
            for group in self._optimiser.param_groups:
                group["lr"] = group["peak"] * min((self.steps + 1) / 3, 1 - self.seconds / seconds)
            remark = step()
            # A process that is suspended does not train meanwhile.
            busy = max(time.process_time() - start[1], self._last_seconds)
            self._last_seconds = min(time.monotonic() - start[0], _MOST_SLOWING * busy)
            self.steps, self.seconds = self.steps + 1, self.seconds + self._last_seconds
            self._record()
            self._checkpoint.save_if_due()
            progress.trained(self._last_seconds, f"step {self.steps}, {remark}")
        self._checkpoint.save()

    def _record(self) -> None:
        clock = torch.tensor([self.steps, self.seconds, self._last_seconds], dtype=torch.float64)
        tensors = {f"{self._name}/weights/{key}": tensor for key, tensor in tensors_of(self._modules).items()}
        for number, state in self._optimiser.state_dict()["state"].items():
            tensors |= {f"{self._name}/adam/{number}/{field}": tensor for field, tensor in state.items()}
        self._checkpoint.tensors |= tensors | {f"{self._name}/clock": clock}


def distill(
    search: LanguageSearch,
    tokenizer: Any,
    texts: Sequence[Sequence[Sample]],
    training: Training,
    progress: Progress,
) -> tuple[Candidates, int, Distilled]:
    """Train, and search among plans that may use what was learned. Pass the plan chosen to `settled`.

    `texts` has the samples that score, those that check, and those to train on.
    """
    model, lessons = search.model, texts[2]
    windows = windows_for(search.context)
    with_features: list[Head] = [Window(window.size, window.sinks, FEATURES) for window in windows]
    with_features.append(Linear("learned", FEATURES))

    def lesson(step: int) -> Sample:
        text = lessons[step % len(lessons)]
        if step % 4 < 3:
            return text
        return probe_samples(tokenizer, [text], SCORING_KINDS, f"lesson {step}")[0]

    install(model, exact_plan(model))
    signs = [
        weight.detach().flatten()[:: 1 + weight.numel() // 64].signbit() for weight in model.parameters()
    ]
    settings = {
        "model": _digest(signs),
        "context": search.context,
        "text": _digest([sample.tokens for samples in texts for sample in samples]),
        "rank": int(training.rank),
    }
    checkpoint = Checkpoint(training.checkpoint, settings)
    search.remember = lambda name, compute: checkpoint.remember(f"{model.dtype}/{name}", compute)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        count, layers = head_counts(model.config)[0], enumerate(layers_of(model))
        maps = {str(index): TrialMap(count, x.head_size, FEATURES).float() for index, x in layers}
        adapters = new_adapters(model, training.rank) if training.rank else {}
    nn.ModuleList([*maps.values(), *adapters.values()]).to(model.device, torch.float32)
    heads = _Stage("heads", {_HEADS_RATE: maps}, checkpoint)

    def descend(loss: Tensor) -> None:
        loss.backward()
        heads.descend(loss.item())

    def match_heads() -> str:
        sample, is_first = lesson(heads.steps), heads.steps == 0
        left = imitation.match_heads(model, sample, [*maps.values()], with_features, is_first, descend)
        return f"tails leave {left:.0%} of the windows' error"

    def match_predictions() -> str:
        sample = lesson(heads.steps + whole.steps)
        install(model, exact_plan(model))
        with torch.no_grad():
            original = final_hidden(model, sample)
        install(model, adapted.plan(student))
        whole.descend(divergence := imitation.match_predictions(model, sample, original))
        return f"{divergence:.4f} nats from the original"

    seconds = 60 * float(training.minutes)
    progress.expect_training(seconds - heads.seconds)
    if "whole/clock" not in checkpoint.tensors:
        share = _HEADS_SHARE if adapters else 1.0
        heads.run(share * seconds, match_heads, "Distilling each head", progress)
    candidates = search.score([Full(), *windows, *with_features], maps, f"{heads.steps}")
    number, distance = search.select(candidates, f"{heads.steps}")

    retuned = copy.deepcopy(maps)
    learned: Learned = {**retuned, **adapters}
    adapted = Candidates(dataclasses.replace(candidates.base, learned=learned), candidates.choices)
    whole = _Stage("whole", {_RETUNING_RATE: retuned, _ADAPTERS_RATE: adapters}, checkpoint)
    student = number or search.first_guess(candidates)  # If no plan passed, adapters may yet let one.
    if adapters and student:
        progress.expect_training(seconds - heads.seconds - whole.seconds)
        whole.run(seconds - heads.seconds, match_predictions, "Distilling the whole model", progress)
        other, other_distance = search.select(adapted, f"{heads.steps}+{whole.steps}")
        if (-other, other_distance) < (-number, distance):  # Cheaper, or as cheap and closer.
            candidates, number = adapted, other
    progress.expect_training(0)
    minutes = round((heads.seconds + whole.seconds) / 60, 2)
    rank = int(training.rank) if candidates is adapted else 0
    return candidates, number, Distilled(minutes=minutes, steps=heads.steps + whole.steps, rank=rank)


def settled(plan: ModelPlan) -> ModelPlan:
    """The plan with only the feature maps that its heads use, in the form that is stored."""
    learned: dict[str, nn.Module] = {}
    for place, module in plan.learned.items():
        if not isinstance(module, TrialMap):
            learned[place] = module
        elif any(kind.learned_features for kind in plan.layers[int(place)]):
            learned[place] = module.settled(plan.layers[int(place)])
    return dataclasses.replace(plan, learned=learned)
