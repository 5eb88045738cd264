"""A router solved in closed form from each stage's statistics. It is never trained, so it never forgets.

Two questions are asked of an input: which label's mean is nearest (linear discriminant analysis), and whether it
is as near its task as that task's own held-out rows were. A row that a stage of free text was taught always goes to it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from everlearn.components.routing.features import Features, Reader
from everlearn.components.routing.profile import Profile
from everlearn.components.routing.recall import fit_recall, recall_scores
from everlearn.data.message import messages, opening_sentences
from everlearn.data.task import Example, TaskSpec
from everlearn.data.wrapping import Fit, best_readings, lacks_only_a_name
from everlearn.store.migrate import text as old_text

ABSTAIN = 0.05
SOLUTION = "solution_"  # before the names of a stored solution's tensors
_SHRINKAGE = 0.3  # of the shared covariance, toward its diagonal. It is applied on loading, so is part of the format
_FEWEST_TO_JUDGE = 19  # held-out rows
_TAUGHT, _REWORDED = 0.9, 0.25  # recall scores: of a taught row, and the least of one that is worded like it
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
    solution: Mapping[str, Tensor] | None = None
    """The router as solved for this stage and all before it. Without it, routing needs every stage's scatter."""

    @property
    def task(self) -> str:
        return self.spec.name


def unpack_stage(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The `profile` and the `solution` of a `RoutedStage`, from what `Router.public_tensors` gave."""
    solution = {name.removeprefix(SOLUTION): tensors[name] for name in tensors if name.startswith(SOLUTION)}
    profile = Profile.of({name: tensor for name, tensor in tensors.items() if not name.startswith(SOLUTION)})
    return {"profile": profile, "solution": solution or None}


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
    """What decided it, if not the whole last message: some parts of that, or a message that it follows up."""


class Router:
    """Of a fixed list of stages. Without a `reader` it can still route features that were stored."""

    def __init__(self, stages: Sequence[RoutedStage], tolerance: float | None, reader: Reader | None = None) -> None:
        self.stages, self.tolerance, self.reader = list(stages), tolerance, reader
        # By name, so that the order of learning cannot matter.
        ordered = sorted(stages, key=lambda stage: (stage.task, stage.version))
        self._profiles = {stage: profile for stage in ordered if (profile := self._remaining(stage))}
        self.live = [stage for stage in stages if stage in self._profiles]
        """The stages that can still be chosen, oldest first."""

    @classmethod
    def solved(
        cls,
        stages: Sequence[RoutedStage],
        vectors: Mapping[int, Tensor],
        tolerance: float | None,
        reader: Reader | None,
    ) -> "Router":
        """Solve it from each stage's scatter and from the row `vectors` of free text, by stage number."""
        newest = replace(stages[-1], solution=None)
        unsolved = cls([*stages[:-1], newest], tolerance)
        solution = {"directions": unsolved._solution[2].contiguous()}
        if taught := [stage for stage in unsolved.live if stage.number in vectors]:
            solution["recall"] = fit_recall([vectors[stage.number] for stage in taught], [s.task for s in taught])
            solution["recall_stages"] = torch.tensor([stage.number for stage in taught])
        return cls([*stages[:-1], replace(newest, solution=solution)], tolerance, reader)

    def public_tensors(self) -> dict[str, Tensor]:
        """What the newest stage stores for serving."""
        solution = self.stages[-1].solution or {"directions": self._solution[2]}
        return self.stages[-1].profile.public_tensors() | {SOLUTION + name: solution[name] for name in solution}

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

    def redefines(self, stage: RoutedStage, other_number: int, label: str) -> bool:
        """Whether the stage's rows of `label` are most like another label's in the other stage, as after a swap."""
        other = next(other for other in self.stages if other.number == other_number)
        if not (stage.labels and other.labels):
            return False
        distances = (other.profile.means - stage.profile.means[list(stage.labels).index(label)]).norm(dim=1)
        return other.labels[int(distances.argmin())] != label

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
        unwrap = old_text.unwrapper(stage.spec for stage in self.live)
        candidates = [messages(example, unwrap) for example in examples]
        flat = [message for some in candidates for message in some]
        features = self.reader.features(flat, max_length)
        familiar = self._familiar(self._tasks if len(flat) > len(examples) else [], features, ABSTAIN)
        chosen, start = [], 0
        for some in candidates:
            chosen.append(start + next((back for back in range(len(some)) if familiar[start + back]), len(some) - 1))
            start += len(some)
        features, read = self._by_parts(features.take(chosen), [flat[index] for index in chosen], max_length)
        return features, [None if one is some[0] else one for one, some in zip(read, candidates, strict=True)]

    def _by_parts(self, features: Features, read: list[Example], limit: int) -> tuple[Features, list[Example]]:
        """Leave out the parts of each message, such as a signature, that are out of scope by themselves."""
        assert self.reader is not None
        reader, old_rule = self.reader, old_text.applies_to(*(stage.spec for stage in self.live))
        specs = {task: [stage.spec for stage in self.of_task(task)] for task in self._tasks}
        labelled = [task for task in specs if all(spec.labels for spec in specs[task])]
        short = [task for task in labelled if all(spec.one_sentence for spec in specs[task])]
        # A benchmark's tasks have neither labels nor an encoder, so their prompts are read whole.
        judges = self._tasks if reader.encoder else labelled
        if old_rule:
            judges = short if reader.encoder else []
        if not judges:
            return features, read
        texts, stages = [message.prompt for message in read], [one for task in judges for one in self.of_task(task)]
        known = {text: features.take([row]) for row, text in enumerate(texts)}

        def judge(candidates: Sequence[str]) -> list[Fit]:
            if new := [text for text in dict.fromkeys(candidates) if text not in known]:
                encoded = reader.features([*map(Example, new)], limit)
                known.update((text, encoded.take([row])) for row, text in enumerate(new))
            some = Features(*map(torch.cat, zip(*(known[text] for text in candidates), strict=True)))
            taught = self._is_taught(some)
            familiarities = -self._strangeness(stages, some).masked_fill(taught, 0)
            return [*map(Fit, familiarities.tolist(), (self._familiar(judges, some, ABSTAIN) | taught).tolist())]

        whole = self._familiar([task for task in specs if task not in judges], features, ABSTAIN) | self._is_taught(
            features
        )
        whole |= torch.tensor([bool(message.prefix or message.suffix) for message in read], dtype=torch.bool)
        long = self._familiar([task for task in judges if task not in short], features, ABSTAIN) | (not short)
        quotations = any(stage.spec.quotations for stage in stages)
        for group, one_sentence in ((~whole & long, False), (~whole & ~long, True)):
            if not (rows := group.nonzero()[:, 0].tolist()):
                continue
            some = [texts[row] for row in rows]
            if old_rule:
                readings = old_text.best_sentences(some, judge)
            else:
                readings = best_readings(some, judge, one_sentence=one_sentence, quotations=quotations)
            for row, text, reading, fit in zip(rows, some, readings, judge(readings), strict=True):
                # Where the base model can answer, an opening that is out of scope may be the request: "Translate this".
                opens = any(reading.split("\n")[0] in part for part in opening_sentences(text))
                safe = self._only_labels or old_rule or (opens and (fit.in_scope or lacks_only_a_name(reading, text)))
                if safe and reading != text:
                    features.means[row], features.lengths[row] = known[reading].means[0], known[reading].lengths[0]
                    read[row] = Example(reading)
        return features, read

    def _is_taught(self, features: Features) -> Tensor:
        """Whether each input is a row that a stage of free text learned."""
        if not self._recall_stages:
            return torch.zeros(len(features.means), dtype=torch.bool)
        return (recall_scores((self.stages[-1].solution or {})["recall"], features.means) >= _TAUGHT).any(dim=1)

    def _familiar(self, tasks: Sequence[str], features: Features, share: float | None = None) -> Tensor:
        """Whether each input is `_within` any of the tasks."""
        found = torch.zeros(len(features.means), dtype=torch.bool)
        for task in tasks:
            if not found.all():
                found[~found] = self._within(self.of_task(task), features.take(~found), share)
        return found

    def route(
        self,
        features: Features,
        *,
        task: str | None = None,
        prefer: str | None = None,
        abstain: float = ABSTAIN,
        recall: bool = True,
    ) -> list[Route]:
        """`task` is the caller's own choice. Of tasks that share their inputs the oldest answers, or `prefer`.

        A label is abstained on where it is stranger than all but the share `abstain` of every task's rows. Only a
        learner that has a task of free text sends anything to the base model. Without `recall`, a taught row is
        routed as a new input like it would be.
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
        if not (self._recall_stages and routes):
            return routes
        routes = self._kept_by_older_stages(routes, features, task)
        return self._recalled(routes, features, task, prefer) if recall else routes

    @cached_property
    def _recall_stages(self) -> list[RoutedStage]:
        """The stage of each column of the recall weights."""
        numbers = (self.stages[-1].solution or {}).get("recall_stages")
        return [] if numbers is None else [stage for stage in self.stages if stage.number in numbers.tolist()]

    def _recalled(self, routes: list[Route], features: Features, task: str | None, prefer: str | None) -> list[Route]:
        """Send each input that is a taught row of free text, or is worded like one, to the stage that learned it."""
        stages, solution = self._recall_stages, self.stages[-1].solution or {}
        scores = recall_scores(solution["recall"], features.means)
        scores[:, [task not in (None, stage.task) for stage in stages]] = 0
        # A low score may be chance, so it only chooses among the stages that the input could have gone to anyway.
        free_text = torch.tensor([bool(route.stage and not route.stage.spec.labels) for route in routes])
        near = torch.stack([self._within([stage], features) | self._in_reach(stage, features) for stage in stages], 1)
        eligible = (scores >= _TAUGHT) | ((scores >= _REWORDED) & free_text[:, None] & (near | bool(task)))
        for row in eligible.any(dim=1).nonzero()[:, 0].tolist():
            best = int(scores[row].masked_fill(~eligible[row], -1).argmax())
            if (current := routes[row].stage) and current not in stages and scores[row, best] < _TAUGHT:
                continue  # that stage has no score to compare with
            taught = [stage for stage, score in zip(stages, scores[row].tolist(), strict=True) if score >= _TAUGHT]
            answering = {stage.task: stage for stage in (*taught, stages[best])}
            sharing = self.sharing_inputs(stages[best].task)
            for stage in (current, *routes[row].others):
                if stage and stage.spec.labels and stage.task in sharing:
                    answering[stage.task] = stage
            first, *others = sorted(answering, key=lambda name: (name != prefer, self._tasks.index(name)))
            route = routes[row] if answering[first] is current else Route(answering[first])
            routes[row] = replace(route, others=tuple(answering[name] for name in others))
        return routes

    def _kept_by_older_stages(self, routes: list[Route], features: Features, task: str | None) -> list[Route]:
        """A stage of free text that kept no row vectors cannot be recalled, so it keeps the inputs that it had."""
        older = [stage for stage in self.stages if stage.number < self._recall_stages[0].number]
        unprotected = {stage for stage in older if stage in self._profiles and not stage.spec.labels}
        if not any(task in (None, stage.task) for stage in unprotected):
            return routes
        before = Router(older, self.tolerance).route(features, task=task, abstain=0)
        return [
            old if old.stage and old.stage in unprotected and new.stage and new.stage.task == old.stage.task else new
            for old, new in zip(before, routes, strict=True)
        ]

    def _in_reach(self, stage: RoutedStage, features: Features) -> Tensor:
        profile = self._profiles[stage]
        least = profile.least_limit(self.tolerance or 0)
        return (
            profile.strangeness(features) <= least if least > 0 else torch.zeros(len(features.means), dtype=torch.bool)
        )

    def _known(self, features: Features) -> Tensor:
        """Whether each input is to go to some adapter, and not to the base model."""
        found = self._familiar(self._tasks, features)
        for stage in self.live:
            found |= self._in_reach(stage, features)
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
        centre = means.mean(dim=0)
        if solution := self.stages[-1].solution:
            return owners, centre, solution["directions"]
        scatter = torch.zeros(means.shape[1], means.shape[1], dtype=torch.double)
        for profile in self._profiles.values():
            assert profile.scatter is not None
            scatter += profile.scatter
        variances = scatter.diagonal()
        floor = 1e-4 * variances.mean() + 1e-12
        shrunk = (1 - _SHRINKAGE) * scatter + torch.diag(_SHRINKAGE * variances + floor)
        directions = torch.linalg.solve(shrunk, (means - centre).T)  # (dimensions, means)
        return owners, centre, directions / ((means - centre).T * directions).sum(dim=0).clamp(min=1e-30).sqrt()
