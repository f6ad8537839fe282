"""Train learned features, and adapters if asked, for a set time. docs/distilling.md describes the method."""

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
from transformers import PreTrainedModel

from twinyoke.attention.heads import Full, Head, Linear, Window, learned_features

from . import conversion, imitation
from .chain import Kinds
from .checkpoint import Checkpoint
from .conversion import Goal, Progress, Search
from .costs import work_share
from .families import family_of, head_counts, head_size, layers_of
from .imitation import Candidates
from .integration import apply, install, plan_restored
from .learned import Learned, new_adapters, tensors_of
from .plan import Distilled, Plan
from .quality import evaluating, final_hidden
from .stretches import Stretch, with_pass_keys

FEATURES = 16
"""Twice as many leave about a twentieth less error, for twice the work."""
MAX_MINUTES = 7 * 24 * 60
MAX_RANK = 256
TRAINING_TOKENS = 1 << 21
"""The most that are cut from the text to train on."""

_HEADS_RATE, _ADAPTERS_RATE, _RETUNING_RATE = 0.025, 1e-3, 0.004
_HEADS_SHARE = 0.35
"""Of the time, when there are adapters to train as well."""
_MOST_SLOWING = 4
"""A step counts for no more than so many times its processor time, or the step before it."""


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


def check_family(config: Any, goal: Goal, training: Training | None) -> None:
    if not family_of(config).causal and (training or goal.max_work is not None):
        raise ValueError(
            f"{'distilling' if training else 'a work budget'} is for language models, not encoders"
        )


def stretches_wanted(context: int, goal: Goal, training: Training | None) -> list[int]:
    """For calibration, for the check, and to train on if at all."""
    if training:
        return [*conversion.stretches_wanted(context), max(1, TRAINING_TOKENS // context)]
    return conversion.stretches_wanted(context, 1 if goal.max_work is None else conversion.ROUNDS)


def _digest(tensors: Sequence[Tensor]) -> str:
    return hashlib.sha256(b"".join(own.cpu().numpy().tobytes() for own in tensors)).hexdigest()


class _Stage:
    """An optimiser and a clock, both kept in the checkpoint."""

    def __init__(self, name: str, groups: dict[float, Learned], checkpoint: Checkpoint) -> None:
        """`groups` has modules by their highest learning rate."""
        self._name, self._checkpoint = name, checkpoint
        self._modules = {place: module for own in groups.values() for place, module in own.items()}
        self._weights = [weight for module in self._modules.values() for weight in module.parameters()]
        self._optimiser = torch.optim.Adam(
            [
                {
                    "params": [weight for module in own.values() for weight in module.parameters()],
                    "peak": peak,
                }
                for peak, own in groups.items()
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
        """Along the gradients that the weights hold."""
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
        whole = max(1, round(seconds))
        progress(title, 0, whole)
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
            progress(f"{title}: step {self.steps}, {remark}", min(math.ceil(self.seconds), whole), whole)
        self._checkpoint.save()
        progress(title, whole, whole)

    def _record(self) -> None:
        clock = torch.tensor([self.steps, self.seconds, self._last_seconds], dtype=torch.float64)
        tensors = {f"{self._name}/weights/{key}": own for key, own in tensors_of(self._modules).items()}
        for number, state in self._optimiser.state_dict()["state"].items():
            tensors |= {f"{self._name}/adam/{number}/{field}": own for field, own in state.items()}
        self._checkpoint.tensors |= tensors | {f"{self._name}/clock": clock}


def find_plan(
    model: PreTrainedModel,
    tokenizer: Any,
    stretches: Sequence[list[Stretch]],
    goal: Goal,
    training: Training | None,
    progress: Progress,
) -> Plan:
    """`stretches` has the sets of `stretches_wanted`."""
    if training is None:
        return conversion.find_plan(model, tokenizer, stretches[0], stretches[1], goal, progress)
    calibration, check, lessons = stretches
    conversion.check_gradients(model)
    windows = conversion.windows_for(len(check[0].tokens))
    with_features: list[Head] = [Window(own.size, own.sinks, FEATURES) for own in windows]
    with_features.append(Linear("learned", FEATURES))

    def lesson(step: int) -> Stretch:
        own = lessons[step % len(lessons)]
        return with_pass_keys(tokenizer, own, 1000 + step) if step % 4 == 3 else own

    with plan_restored(model):
        apply(model, Full())
        samples = [own.detach().flatten()[:: 1 + own.numel() // 64].signbit() for own in model.parameters()]
        settings = {
            "model": _digest(samples),
            "context": len(check[0].tokens),
            "text": _digest([own.tokens for own in (*calibration, *check, *lessons)]),
            "rank": int(training.rank),
        }
        checkpoint = Checkpoint(training.checkpoint, settings)

        def remember(name: str, compute: Callable[[], Tensor]) -> Tensor:
            return checkpoint.remember(f"{model.dtype}/{name}", compute)

        search = Search(model, tokenizer, calibration, check, goal, progress, remember)
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            shape = head_counts(model.config)[0], head_size(model.config), FEATURES
            maps = {str(index): Candidates(*shape).float() for index in range(len(layers_of(model)))}
            adapters = new_adapters(model, training.rank) if training.rank else {}
        nn.ModuleList([*maps.values(), *adapters.values()]).to(model.device, torch.float32)
        heads = _Stage("heads", {_HEADS_RATE: maps}, checkpoint)

        def descend(loss: Tensor) -> None:
            loss.backward()
            heads.descend(loss.item())

        def match_heads() -> str:
            own, is_first = lesson(heads.steps), heads.steps == 0
            left = imitation.match_heads(model, own, [*maps.values()], with_features, is_first, descend)
            return f"tails leave {left:.0%} of the windows' error"

        def match_predictions() -> str:
            own = lesson(heads.steps + whole.steps)
            apply(model, Full())
            with torch.no_grad():
                original = final_hidden(model, own)
            install(model, Plan(layers, learned=learned))
            whole.descend(divergence := imitation.match_predictions(model, own, original))
            return f"{divergence:.4f} nats from the original"

        seconds = 60 * float(training.minutes)
        with evaluating(model):
            if "whole/clock" not in checkpoint.tensors:
                share = _HEADS_SHARE if adapters else 1.0
                heads.run(share * seconds, match_heads, "Distilling each head", progress)
            chain = search.chain([Full(), *windows, *with_features], maps, f"{heads.steps}")
            plan = search.best(chain, maps, f"{heads.steps}")
            layers, retuned = plan.layers, copy.deepcopy(maps)
            if layers == chain.kinds(0) and goal.max_loss is not None:  # Adapters may yet let one pass.
                layers = chain.kinds(chain.frontier.last_within(math.log1p(goal.max_loss / 100)))
            learned: Learned = {**retuned, **adapters}
            whole = _Stage("whole", {_RETUNING_RATE: retuned, _ADAPTERS_RATE: adapters}, checkpoint)
            if adapters and layers != chain.kinds(0):
                whole.run(seconds - heads.seconds, match_predictions, "Distilling the whole model", progress)
                adapted = search.best(chain, learned, f"{heads.steps}+{whole.steps}")
                if _standing(model, adapted) < _standing(model, plan):
                    plan, maps = adapted, retuned
    assert plan.conversion
    kept = adapters if plan.learned.keys() & adapters.keys() else {}
    distilled = Distilled(
        minutes=round((heads.seconds + whole.seconds) / 60, 2),
        steps=heads.steps + whole.steps,
        rank=int(training.rank) if kept else 0,
    )
    record = plan.conversion.model_copy(update={"distilled": distilled})
    return dataclasses.replace(plan, conversion=record, learned={**_settled(maps, plan.layers), **kept})


def _standing(model: PreTrainedModel, plan: Plan) -> tuple[float, float]:
    """Of a plan that is within its budget. Lower is better."""
    assert plan.conversion
    return work_share(model, plan, plan.conversion.context), plan.conversion.checked_loss


def _settled(maps: dict[str, Candidates], layers: Kinds) -> Learned:
    pairs = zip(maps.items(), layers, strict=True)
    return {place: own.settled(kinds) for (place, own), kinds in pairs if any(map(learned_features, kinds))}
