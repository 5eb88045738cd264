"""Out-of-scope detection: compares an input's OOD score with the scores of a task's held-out rows."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from everlearn.components.routing.features import Features
from everlearn.components.routing.profile import DEFAULT_TOLERANCE, Profile
from everlearn.components.routing.stage import RoutedStage

# Extra tolerance for a label task: it is better to abstain on an odd input than to give it the base model's free text.
_LABEL_MARGIN = 0.5


class ScopeDetector:
    """Applies two thresholds to OOD scores. `abstain` sets the one for abstaining on a label, and `tolerance` sets a
    looser one, past which an input goes to the base model. Methods return one value for each row of `features`.
    """

    def __init__(self, profiles: Mapping[RoutedStage, Profile], tolerance: float | None) -> None:
        """`profiles` has the stages that can be chosen, oldest first."""
        self._profiles, self._tolerance = profiles, tolerance
        self.stages = list(profiles)
        self.tasks = list(dict.fromkeys(stage.task for stage in profiles))
        self.only_labels = all(stage.spec.labels for stage in profiles)

    def stages_of(self, task: str) -> list[RoutedStage]:
        return [stage for stage in self.stages if stage.task == task]

    def ood_score(self, stages: Iterable[RoutedStage], features: Features) -> Tensor:
        """Return the lowest OOD score over the stages."""
        return torch.stack([self._profiles[stage].ood_score(features) for stage in stages]).amin(dim=0)

    def in_scope(self, tasks: Iterable[str], features: Features, abstain: float) -> Tensor:
        """Return whether any of the tasks accepts the input, if each rejects the share `abstain` of its own rows."""
        accepted = _all_false(features)
        for task in tasks:
            if not accepted.all():
                stages, remaining = self.stages_of(task), ~accepted
                threshold = self._conformal_threshold(stages, abstain)
                accepted[remaining] = self.ood_score(stages, features.take(remaining)) <= threshold
        return accepted

    def gets_adapter(self, features: Features) -> Tensor:
        """Return whether the input goes to some adapter, and not to the base model."""
        if self._tolerance is None or self.only_labels:
            return ~_all_false(features)
        accepted = _all_false(features)
        for task in self.tasks:
            accepted |= self.within_tolerance(self.stages_of(task), features)
        for stage in self.stages:
            accepted |= self.within_min_threshold(stage, features)
        return accepted

    def within_tolerance(self, stages: Sequence[RoutedStage], features: Features) -> Tensor:
        """Return whether the OOD score is within the tolerance of these stages, which are all of one task."""
        tolerance = DEFAULT_TOLERANCE if self._tolerance is None else self._tolerance
        if stages[0].spec.labels:
            tolerance += _LABEL_MARGIN
        return self.ood_score(stages, features) <= stages[0].profile.threshold(_held_out_scores(stages), tolerance)

    def within_min_threshold(self, stage: RoutedStage, features: Features) -> Tensor:
        """Return whether the input is so close to the stage that it is accepted whatever the held-out scores are."""
        threshold = stage.profile.min_threshold(self._tolerance or 0)
        return self.ood_score([stage], features) <= threshold if threshold > 0 else _all_false(features)

    def _conformal_threshold(self, stages: Sequence[RoutedStage], abstain: float) -> float:
        scores = _held_out_scores(stages)
        rank = math.ceil((len(scores) + 1) * (1 - abstain) - 1e-9)
        if rank <= len(scores):
            return float(scores[rank - 1])
        # There are too few rows to estimate so high a quantile, so accept at least all of them.
        return max([stages[0].profile.threshold(scores, DEFAULT_TOLERANCE), *scores[-1:].tolist()])


def _held_out_scores(stages: Sequence[RoutedStage]) -> Tensor:
    return torch.cat([stage.profile.held_out for stage in stages]).sort().values


def _all_false(features: Features) -> Tensor:
    return torch.zeros(len(features.means), dtype=torch.bool)
