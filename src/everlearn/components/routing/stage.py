"""What the router knows about one stage, and how that is stored as tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from everlearn.components.routing.profile import Profile
from everlearn.data.task import TaskSpec

_SOLUTION_PREFIX = "solution_"  # tells the solution's tensors from the profile's in one file


@dataclass(frozen=True, eq=False, kw_only=True)
class RoutedStage:
    """One adapter that the router can choose, with the statistics of its training inputs."""

    number: int
    version: int
    """The number of earlier stages of the same task."""
    spec: TaskSpec
    """Its `labels` are only those that this stage learned."""
    profile: Profile
    labels: Sequence[str] | None
    """The label of each of the profile's means, if known."""
    replaces: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """Maps an earlier stage's number to the labels that this stage relearned. Free text counts as the label ""."""
    shares_inputs: Sequence[int] = ()
    """The stages of other tasks that ask a different question about the same inputs."""
    solution: Mapping[str, Tensor] | None = None
    """The router's weights for this stage and all earlier ones. Without them, routing needs every stage's scatter."""

    @property
    def task(self) -> str:
        return self.spec.name


def pack_stage(profile: Profile, solution: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that a stage stores for serving."""
    return profile.public_tensors() | {_SOLUTION_PREFIX + name: tensor for name, tensor in solution.items()}


def unpack_stage(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Invert `pack_stage`, giving the `profile` and `solution` arguments of `RoutedStage`."""
    profile, solution = {}, {}
    for name, tensor in tensors.items():
        if name.startswith(_SOLUTION_PREFIX):
            solution[name.removeprefix(_SOLUTION_PREFIX)] = tensor
        else:
            profile[name] = tensor
    return {"profile": Profile.from_tensors(profile), "solution": solution or None}
