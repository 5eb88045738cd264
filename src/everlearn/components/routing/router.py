"""A router solved in closed form from each stage's statistics. It is never trained, so it never forgets.

Two questions are asked of an input: which label's mean is nearest (linear discriminant analysis), and whether it
is as near its task as that task's own held-out rows were.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from everlearn.components.routing.features import Features, Reader
from everlearn.components.routing.profile import Profile
from everlearn.data.message import alone, messages, opening_sentences
from everlearn.data.task import Example, TaskSpec

ABSTAIN = 0.05
_SHRINKAGE = 0.3  # of the shared covariance, toward its diagonal. It is applied on loading, so is part of the format
_MOST_SENTENCES = 12
_FEWEST_TO_JUDGE = 19  # held-out rows
_LABEL_MARGIN = 0.5  # of tolerance: an odd input of a task of labels is better abstained on than given free text


@dataclass(frozen=True, eq=False, kw_only=True)
class RoutedStage:
    number: int
    version: int
    """How many stages of its task came before it."""
    spec: TaskSpec
    """With the labels that this stage was taught."""
    profile: Profile
    labels: Sequence[str] | None
    """The label of each of the profile's means, where that is known."""
    replaces: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """By earlier stage, the labels whose rows this one was taught again. Free text has one, the empty label."""
    shares_inputs: Sequence[int] = ()
    """Stages of other tasks that ask another question of the same inputs."""

    @property
    def task(self) -> str:
        return self.spec.name


@dataclass(frozen=True)
class Route:
    stage: RoutedStage | None
    """None is the base model."""
    nearest: str | None = None
    """The label whose mean is nearest."""
    abstained: bool = False
    others: tuple[RoutedStage, ...] = ()
    """A stage of each other task that takes the same inputs."""
    message: Example | None = None
    """What decided it, if not the whole last message: one sentence of that, or a message that it follows up."""


class Router:
    """Of a fixed list of stages. Without a `reader` it can still route features that were stored."""

    def __init__(self, stages: Sequence[RoutedStage], tolerance: float | None, reader: Reader | None = None) -> None:
        self.stages, self.tolerance, self.reader = list(stages), tolerance, reader
        # By name, so that the order of learning cannot matter.
        ordered = sorted(stages, key=lambda stage: (stage.task, stage.version))
        self._profiles = {stage: profile for stage in ordered if (profile := self._remaining(stage))}
        self.live = [stage for stage in stages if stage in self._profiles]
        """The stages that can still be chosen, oldest first."""

    def _replaced(self, stage: RoutedStage) -> set[str]:
        return {label for later in self.stages for label in later.replaces.get(stage.number, ())}

    def labels(self, stage: RoutedStage) -> list[str]:
        """Those that the stage may still give."""
        replaced = self._replaced(stage)
        return [label for label in stage.spec.labels or () if label not in replaced]

    def _remaining(self, stage: RoutedStage) -> Profile | None:
        if (replaced := self._replaced(stage)).issuperset(stage.spec.labels or [""]):
            return None
        if not (replaced and stage.labels):
            return stage.profile
        return replace(stage.profile, means=stage.profile.means[[label not in replaced for label in stage.labels]])

    def of_task(self, task: str) -> list[RoutedStage]:
        return [stage for stage in self.live if stage.task == task]

    def sharing_inputs(self, task: str) -> list[str]:
        """The task and those that take the same inputs, oldest first."""
        tasks = {stage.number: stage.task for stage in self.stages}
        pairs = [{stage.task, tasks.get(number)} for stage in self.stages for number in stage.shares_inputs]
        return [name for name in dict.fromkeys(tasks.values()) if name == task or {name, task} in pairs]

    def read(self, examples: Sequence[Example], max_length: int) -> tuple[Features, list[Example | None]]:
        """Each input's features, and what they are of where that is not the whole of its last message.

        A message that may be a follow-up counts only if it is plainly one of some task's.
        """
        assert self.reader is not None
        candidates = [messages(example) for example in examples]
        flat = [message for some in candidates for message in some]
        features = self.reader.features(flat, max_length)
        familiar = self._familiar(self._tasks if len(flat) > len(examples) else [], features, ABSTAIN)
        chosen, start = [], 0
        for some in candidates:
            chosen.append(start + next((back for back in range(len(some)) if familiar[start + back]), len(some) - 1))
            start += len(some)
        features, read = self._best_sentences(features.take(chosen), [flat[index] for index in chosen], max_length)
        return features, [None if one is some[0] else one for one, some in zip(read, candidates, strict=True)]

    def _best_sentences(self, features: Features, read: list[Example], limit: int) -> tuple[Features, list[Example]]:
        """No rule knows every opening and footer, but tasks of one-sentence labels know their own sentences."""
        assert self.reader is not None
        short = [t for t in self._tasks if all(one.spec.labels and one.spec.one_sentence for one in self.of_task(t))]
        if not (short and self.reader.encoder):
            return features, read
        taken = self._familiar([task for task in self._tasks if task not in short], features, ABSTAIN)
        pieces = [[] if whole else opening_sentences(message) for message, whole in zip(read, taken, strict=True)]
        parts = [
            (row, alone(Example(one)))
            for row, some in enumerate(pieces)
            if len(some) <= _MOST_SENTENCES
            for one in some
        ]
        if not parts:
            return features, read
        found = self.reader.features([part for _, part in parts], limit)
        stages = [stage for task in short for stage in self.of_task(task)]
        best, distances = self._strangeness(stages, features), self._strangeness(stages, found)
        for index in self._familiar(short, found, ABSTAIN).nonzero()[:, 0].tolist():
            if distances[index] < best[row := parts[index][0]]:
                best[row], features.means[row], read[row] = distances[index], found.means[index], parts[index][1]
        return features, read

    def _familiar(self, tasks: Sequence[str], features: Features, share: float | None = None) -> Tensor:
        """Whether each input is `_within` any of the tasks."""
        found = torch.zeros(len(features.means), dtype=torch.bool)
        for task in tasks:
            if not found.all():
                found[~found] = self._within(self.of_task(task), features.take(~found), share)
        return found

    def route(
        self, features: Features, *, task: str | None = None, prefer: str | None = None, abstain: float = ABSTAIN
    ) -> list[Route]:
        """`task` is the caller's own choice. Of tasks that share their inputs the oldest answers, or `prefer`.

        A label is abstained on where it is stranger than all but the share `abstain` of every task's rows. Only a
        learner that has a task of free text sends anything to the base model.
        """
        owners, centre, directions = self._solution
        scores = (features.means.double() - centre) @ directions  # (rows, means)
        names = [task or owners[index][0].task for index in scores.argmax(dim=1).tolist()]
        groups = {name: [task] if task else self.sharing_inputs(name) for name in set(names)}
        nearest = {name: self._nearest(name, scores, features) for name in set().union(*groups.values())}
        all_known = bool(task) or self.tolerance is None or self._only_labels
        known = [True] * len(names) if all_known else self._known(features).tolist()
        sure = self._familiar([task] if task else self._tasks, features, abstain).tolist() if abstain else known
        routes = []
        for row, name in enumerate(names):
            group = groups[name]
            first = prefer if prefer in group else group[0]
            others = tuple(nearest[other][row][0] for other in group if other != first)
            stage, label = nearest[first][row]
            abstained = bool(stage.spec.labels) and not sure[row]
            routes.append(Route(stage, label, abstained, others) if known[row] else Route(None))
        return routes

    def _known(self, features: Features) -> Tensor:
        """Whether each input is to go to some adapter, and not to the base model."""
        found = self._familiar(self._tasks, features)
        for profile in self._profiles.values():
            if (least := profile.least_limit(self.tolerance or 0)) > 0:
                found |= profile.strangeness(features) <= least
        return found

    @cached_property
    def _tasks(self) -> list[str]:
        return list(dict.fromkeys(stage.task for stage in self.live))

    @cached_property
    def _only_labels(self) -> bool:
        return all(stage.spec.labels for stage in self.live)

    def _nearest(self, task: str, scores: Tensor, features: Features) -> list[tuple[RoutedStage, str | None]]:
        owners = self._solution[0]
        columns = [index for index, (stage, _) in enumerate(owners) if stage.task == task]
        found = [owners[columns[index]] for index in scores[:, columns].argmax(dim=1).tolist()]
        # A later stage of free text went on from the one before, so it answers whatever is like its own rows.
        for stage in self.of_task(task)[1:]:
            if not stage.spec.labels and len(stage.profile.held_out) >= _FEWEST_TO_JUDGE:
                alike = self._within([stage], features).tolist()
                found = [
                    (stage, None) if like and old[0].number < stage.number else old
                    for like, old in zip(alike, found, strict=True)
                ]
        return found

    def _within(self, stages: Sequence[RoutedStage], features: Features, share: float | None = None) -> Tensor:
        """Whether each input is no stranger than all but `share` of the stages' rows, or than their tolerance."""
        profiles = [self._profiles[stage] for stage in stages]
        held_out = torch.cat([profile.held_out for profile in profiles]).sort().values
        place = math.ceil((len(held_out) + 1) * (1 - share) - 1e-9) if share else math.inf  # a conformal quantile
        if place <= len(held_out):
            limit = float(held_out[int(place) - 1])
        elif share:  # too few rows to tell so small a share
            limit = max([profiles[0].limit(held_out, 3.0), *held_out[-1:].tolist()])
        else:
            tolerance = 3.0 if self.tolerance is None else self.tolerance
            limit = profiles[0].limit(held_out, tolerance + _LABEL_MARGIN * bool(stages[0].spec.labels))
        return self._strangeness(stages, features) <= limit

    def _strangeness(self, stages: Sequence[RoutedStage], features: Features) -> Tensor:
        return torch.stack([self._profiles[stage].strangeness(features) for stage in stages]).amin(dim=0)

    @cached_property
    def _solution(self) -> tuple[list[tuple[RoutedStage, str | None]], Tensor, Tensor]:
        """Nearest by angle after whitening: a short text's mean is noisy in size, which misleads a distance."""
        owners: list[tuple[RoutedStage, str | None]] = []
        for stage, profile in self._profiles.items():
            owners += [
                (stage, label) for label in (self.labels(stage) if stage.labels else [None] * len(profile.means))
            ]
        means = torch.cat([profile.means for profile in self._profiles.values()]).double()
        scatter = torch.zeros(means.shape[1], means.shape[1], dtype=torch.double)
        for profile in self._profiles.values():
            scatter += profile.scatter
        variances = scatter.diagonal()
        floor = 1e-4 * variances.mean() + 1e-12
        shrunk = (1 - _SHRINKAGE) * scatter + torch.diag(_SHRINKAGE * variances + floor)
        centre = means.mean(dim=0)
        directions = torch.linalg.solve(shrunk, (means - centre).T)  # (dimensions, means)
        return owners, centre, directions / ((means - centre).T * directions).sum(dim=0).clamp(min=1e-30).sqrt()
