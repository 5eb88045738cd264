"""The router. It is solved in closed form from each stage's statistics, so a new stage cannot make it forget.

An input goes to the stage with the nearest class mean, unless it is out of scope for every task. A row that a
free-text stage was trained on always goes back to that stage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from everlearn.components.routing.discriminant import Discriminant
from everlearn.components.routing.features import FeatureExtractor, Features
from everlearn.components.routing.inputs import InputReader
from everlearn.components.routing.profile import Profile
from everlearn.components.routing.recall import REWORDED_SCORE, TRAINED_SCORE, RowRecall, fit_recall
from everlearn.components.routing.scope import ScopeDetector
from everlearn.components.routing.stage import RoutedStage, pack_stage
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.task import Example

_MIN_HELD_OUT_ROWS = 19  # to trust a single stage's threshold

_Class = tuple[RoutedStage, str | None]
"""The stage and the label that a class mean belongs to. The label is None for free text, or if it is not known."""


@dataclass(frozen=True)
class Route:
    """The router's decision for one input."""

    stage: RoutedStage | None
    """None stands for the base model."""
    nearest_label: str | None = None
    abstained: bool = False
    others: tuple[RoutedStage, ...] = ()
    """One stage for each other task that asks a different question about the same inputs."""
    message: Example | None = None
    """The text that was routed, if it is only a part of the last message, or an earlier message."""


class Router:
    """Routes among a fixed list of stages. Without an `extractor` it can still route precomputed features.

    `tolerance` sets how far out of scope an input must be to go to the base model. With None, no input does.
    """

    def __init__(
        self, stages: Sequence[RoutedStage], tolerance: float | None, extractor: FeatureExtractor | None = None
    ) -> None:
        self.stages, self.tolerance, self.extractor = list(stages), tolerance, extractor
        self._profiles = {stage: profile for stage in stages if (profile := self._active_profile(stage))}
        self._scope = ScopeDetector(self._profiles, tolerance)
        self.active_stages = list(self._profiles)
        """The stages that later ones have not wholly replaced, oldest first."""

    @classmethod
    def solved(
        cls,
        stages: Sequence[RoutedStage],
        vectors: Mapping[int, Tensor],
        tolerance: float | None,
        extractor: FeatureExtractor | None,
    ) -> "Router":
        """Return a router whose newest stage holds a fresh `solution`.

        Every profile must have its scatter. `vectors` maps a free-text stage's number to the vectors of its rows.
        """
        newest = replace(stages[-1], solution=None)
        unsolved = cls([*stages[:-1], newest], tolerance)
        solution = {"directions": unsolved._discriminant.directions.contiguous()}
        if recalled := [stage for stage in unsolved.active_stages if stage.number in vectors]:
            numbers = [stage.number for stage in recalled]
            solution["recall"] = fit_recall([vectors[number] for number in numbers], [stage.task for stage in recalled])
            solution["recall_stages"] = torch.tensor(numbers)
        return cls([*stages[:-1], replace(newest, solution=solution)], tolerance, extractor)

    def public_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that the newest stage stores for serving."""
        newest = self.stages[-1]
        return pack_stage(newest.profile, newest.solution or {"directions": self._discriminant.directions})

    def stages_of(self, task: str) -> list[RoutedStage]:
        """Return the task's active stages, oldest first."""
        return self._scope.stages_of(task)

    def labels(self, stage: RoutedStage) -> list[str]:
        """Return the stage's labels that no later stage has replaced."""
        replaced = self._replaced_labels(stage)
        return [label for label in stage.spec.labels or () if label not in replaced]

    def tasks_sharing_inputs(self, task: str) -> list[str]:
        """Return this task and those that ask a different question about the same inputs, oldest first."""
        tasks = {stage.number: stage.task for stage in self.stages}
        pairs = [{stage.task, tasks.get(number)} for stage in self.stages for number in stage.shares_inputs]
        return [name for name in dict.fromkeys(tasks.values()) if name == task or {name, task} in pairs]

    def redefines(self, stage: RoutedStage, other_number: int, label: str) -> bool:
        """Return whether the stage's mean for `label` is nearest another label's in the other stage, as in a swap."""
        other = next(other for other in self.stages if other.number == other_number)
        if not (stage.labels and other.labels):
            return False
        distances = (other.profile.means - stage.profile.means[list(stage.labels).index(label)]).norm(dim=1)
        return other.labels[int(distances.argmin())] != label

    def read(self, examples: Sequence[Example], max_length: int) -> tuple[Features, list[Example | None]]:
        """Return the features to route each example by, and each one's `Route.message`."""
        assert self.extractor is not None
        return InputReader(self.extractor, self._scope, self._recall, max_length).read(examples)

    def route(
        self,
        features: Features,
        *,
        task: str | None = None,
        prefer: str | None = None,
        abstain: float = DEFAULT_ABSTAIN,
        recall: bool = True,
    ) -> list[Route]:
        """Return a route for each row of `features`. Given a `task`, choose only among its stages.

        Among tasks that share their inputs, `prefer` answers first, or else the oldest. A label task abstains on an
        input whose OOD score is in the top `abstain` share for every task. With `recall=False`, a trained row is
        routed as if it were new.
        """
        scores = self._discriminant.scores(features.means)  # (rows, classes)
        nearest_tasks = [task or self._classes[index][0].task for index in scores.argmax(dim=1).tolist()]
        groups = {name: [task] if task else self.tasks_sharing_inputs(name) for name in set(nearest_tasks)}
        nearest = {name: self._nearest_classes(name, scores, features) for name in set().union(*groups.values())}
        gets_adapter = [True] * len(scores) if task else self._scope.gets_adapter(features).tolist()
        in_scope = [True] * len(scores)
        if abstain:
            in_scope = self._scope.in_scope([task] if task else self._scope.tasks, features, abstain).tolist()

        routes = []
        for row, nearest_task in enumerate(nearest_tasks):
            group = groups[nearest_task]
            first = prefer if prefer in group else group[0]
            others = tuple(nearest[other][row][0] for other in group if other != first)
            stage, label = nearest[first][row]
            abstained = bool(stage.spec.labels) and not in_scope[row]
            routes.append(Route(stage, label, abstained, others) if gets_adapter[row] else Route(None))

        if self._recall and routes:
            routes = self._protect_stages_without_recall(self._recall, routes, features, task)
            if recall:
                routes = self._apply_recall(self._recall, routes, features, task, prefer)
        return routes

    def _nearest_classes(self, task: str, scores: Tensor, features: Features) -> list[_Class]:
        """Return each row's nearest class among those of one task."""
        columns = [index for index, (stage, _) in enumerate(self._classes) if stage.task == task]
        nearest = [self._classes[columns[index]] for index in scores[:, columns].argmax(dim=1).tolist()]
        # A later free-text stage was initialised from the one before, so it takes any input that resembles its rows.
        for stage in self.stages_of(task)[1:]:
            if not stage.spec.labels and len(stage.profile.held_out) >= _MIN_HELD_OUT_ROWS:
                for row in self._scope.within_tolerance([stage], features).nonzero()[:, 0].tolist():
                    if nearest[row][0].number < stage.number:
                        nearest[row] = (stage, None)
        return nearest

    def _protect_stages_without_recall(
        self, recall: RowRecall, routes: list[Route], features: Features, task: str | None
    ) -> list[Route]:
        """Let a free-text stage that stored no row vectors keep the inputs that it got before any stage stored them."""
        older = [stage for stage in self.stages if stage.number < recall.stages[0].number]
        protected = {stage for stage in older if stage in self._profiles and not stage.spec.labels}
        if not any(task in (None, stage.task) for stage in protected):
            return routes
        old_routes = Router(older, self.tolerance).route(features, task=task, abstain=0)
        return [
            old if old.stage and old.stage in protected and new.stage and new.stage.task == old.stage.task else new
            for old, new in zip(old_routes, routes, strict=True)
        ]

    def _apply_recall(
        self, recall: RowRecall, routes: list[Route], features: Features, task: str | None, prefer: str | None
    ) -> list[Route]:
        """Redirect each trained free-text row, and each rewording of one, to the stage that learned it."""
        stages, scope = recall.stages, self._scope
        scores = recall.scores(features.means)  # (rows, stages)
        scores[:, [task not in (None, stage.task) for stage in stages]] = 0
        # A low score may be chance, so it only chooses among stages that the input could have gone to anyway.
        free_text = torch.tensor([bool(route.stage and not route.stage.spec.labels) for route in routes])
        close = [
            scope.within_tolerance([stage], features) | scope.within_min_threshold(stage, features) for stage in stages
        ]
        reachable = free_text[:, None] & (torch.stack(close, dim=1) | bool(task))
        eligible = (scores >= TRAINED_SCORE) | ((scores >= REWORDED_SCORE) & reachable)

        for row in eligible.any(dim=1).nonzero()[:, 0].tolist():
            best = int(scores[row].masked_fill(~eligible[row], -1).argmax())
            current = routes[row].stage
            if current and current not in stages and scores[row, best] < TRAINED_SCORE:
                continue  # the current stage has no recall score to compare with
            trained = [
                stage for stage, score in zip(stages, scores[row].tolist(), strict=True) if score >= TRAINED_SCORE
            ]
            routes[row] = self._redirect(routes[row], stages[best], trained, prefer)
        return routes

    def _redirect(self, route: Route, best: RoutedStage, trained: Sequence[RoutedStage], prefer: str | None) -> Route:
        """Route to `best`. Other tasks still answer if they were `trained` on the row, or label the same inputs."""
        stage_by_task = {stage.task: stage for stage in (*trained, best)}
        sharing = self.tasks_sharing_inputs(best.task)
        for stage in (route.stage, *route.others):
            if stage and stage.spec.labels and stage.task in sharing:
                stage_by_task[stage.task] = stage
        first, *others = sorted(stage_by_task, key=lambda name: (name != prefer, self._scope.tasks.index(name)))
        if stage_by_task[first] is not route.stage:
            route = Route(stage_by_task[first])
        return replace(route, others=tuple(stage_by_task[name] for name in others))

    def _replaced_labels(self, stage: RoutedStage) -> set[str]:
        return {label for later in self.stages for label in later.replaces.get(stage.number, ())}

    def _active_profile(self, stage: RoutedStage) -> Profile | None:
        """Return the stage's profile without the means of replaced labels, or None if all are replaced."""
        replaced = self._replaced_labels(stage)
        if replaced.issuperset(stage.spec.labels or [""]):
            return None
        if not (replaced and stage.labels):
            return stage.profile
        return replace(stage.profile, means=stage.profile.means[[label not in replaced for label in stage.labels]])

    @cached_property
    def _stages_by_name(self) -> list[RoutedStage]:
        """The order of the discriminant's classes, chosen so that the order of learning cannot change a result."""
        return sorted(self.active_stages, key=lambda stage: (stage.task, stage.version))

    @cached_property
    def _classes(self) -> list[_Class]:
        return [
            (stage, label)
            for stage in self._stages_by_name
            for label in (self.labels(stage) if stage.labels else [None] * len(stage.profile.means))
        ]

    @cached_property
    def _discriminant(self) -> Discriminant:
        solution = self.stages[-1].solution or {}
        return Discriminant([self._profiles[stage] for stage in self._stages_by_name], solution.get("directions"))

    @cached_property
    def _recall(self) -> RowRecall | None:
        solution = self.stages[-1].solution or {}
        if "recall" not in solution:
            return None
        numbers = solution["recall_stages"].tolist()
        stages = [stage for stage in self.stages if stage.number in numbers]
        return RowRecall(stages, solution["recall"]) if stages else None
