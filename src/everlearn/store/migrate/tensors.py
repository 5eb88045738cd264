"""Reading the tensor files of formats 1 and 2 as current ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load, load_file
from torch import Tensor

from everlearn.store.folder import Folder
from everlearn.store.records import PROBES_FILE, STATE_FILE, Stage

if TYPE_CHECKING:
    from everlearn.components.routing import Profile

_PROFILE = "profile."  # format 1 has no file for the router, and keeps its statistics among the adapter's weights


def migrate_head(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A classifier's head of format 2 has no offsets."""
    return {"offsets": torch.zeros_like(tensors["weights"][:, 0]), **tensors}


def adapter_state(stage: Stage, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a stage's saved state without any router statistics that format 1 mixed into it."""
    is_routed = PROBES_FILE in stage.files
    return {key: tensor for key, tensor in state.items() if not (is_routed and key.startswith(_PROFILE))}


def profile_in_state(folder: Folder, stage: Stage) -> "Profile":
    """Read the router statistics of a format 1 stage, and score its test rows as later formats do when they train."""
    from everlearn.components.routing import Features, Profile

    state = load_file(folder.stage_file(stage, STATE_FILE))
    profile = Profile.from_tensors(
        {key.removeprefix(_PROFILE): state[key] for key in state if key.startswith(_PROFILE)}
    )
    if PROBES_FILE not in stage.files:
        return profile
    probes = load(folder.read(stage, PROBES_FILE))
    return replace(profile, held_out=profile.ood_score(Features(probes["means"], probes["lengths"])))
