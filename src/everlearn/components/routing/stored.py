"""Reading a router's stages from a learner's folder. This loads no model."""

from collections.abc import Sequence

from safetensors.torch import load_file

from everlearn.components.routing.stage import RoutedStage, unpack_stage
from everlearn.store.folder import Folder
from everlearn.store.migrate.tensors import profile_in_state
from everlearn.store.records import ROUTER_FILE, Routing, Stage


def read_routed_stages(folder: Folder, stages: Sequence[Stage], known: Sequence[RoutedStage] = ()) -> list[RoutedStage]:
    """Return what the router needs of each stage. The first of them may be `known` already."""
    routed = list(known)
    for stage in stages[len(known) :]:
        routing = stage.routing or Routing()
        if ROUTER_FILE in stage.files:
            state = unpack_stage(load_file(folder.stage_file(stage, ROUTER_FILE)))
        else:
            state = {"profile": profile_in_state(folder, stage)}
        routed.append(
            RoutedStage(
                number=stage.number,
                version=sum(earlier.task == stage.names[0] for earlier in routed),
                spec=stage.tasks[0].spec,
                labels=routing.labels,
                replaces=stage.replaces,
                shares_inputs=routing.shares_inputs,
                **state,
            )
        )
    return routed
