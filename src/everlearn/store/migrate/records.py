"""Reading the JSON records of formats 1 and 2 as current ones. This happens in memory, each time one is read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from everlearn.data.task import TEXT_RULE, TaskSpec
from everlearn.store.records import LearnerConfig


def migrate_config(config: LearnerConfig, folder: Path) -> LearnerConfig:
    """Fill in what an older learner.json lacks, so that the learner behaves as it did."""
    if config.method == "analytic":
        # Format 2 had no label balancing. It stored the options of gradient methods, which were always off.
        options = {name: value for name, value in config.options.items() if name not in ("replay", "rehearsal", "migu")}
        config = replace(config, options={"balance": False} | options)
    if config.method == "lfpt5":  # formats 1 and 2 had a loss for generating rows
        config = replace(
            config, options={name: value for name, value in config.options.items() if name != "generation"}
        )
    if config.format == 1:  # it has no `last`, but a stage that was lost leaves its scores
        prefixes = (path.name.split("-")[0] for name in ("stages", "scores") for path in folder.glob(f"{name}/*"))
        numbers = [int(prefix) for prefix in prefixes if prefix.isdecimal()]
        config = replace(config, last=max([0, *numbers, *config.forgotten]))
    return config


def migrate_stage(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"tasks": [task | {"spec": _with_multilabel(task["spec"])} for task in record["tasks"]]}


def migrate_score(record: dict[str, Any]) -> dict[str, Any]:
    return _with_multilabel(record)


def _with_multilabel(record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 called this field `several`."""
    return record | {"multilabel": record["several"]} if "several" in record else record


def keeps_max_length(spec: TaskSpec, max_length: int) -> bool:
    """Return whether a stored task's `max_length` should be kept. Formats 1 and 2 stored their low default too."""
    return spec.text_rule >= TEXT_RULE or max_length != 512


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Read an export's manifest. In format 1 a router has one adapter for each task, and lists no stages."""
    if manifest["format"] != 1 or not (router := manifest["router"]):
        return manifest
    tasks = {task["name"]: task for task in manifest["tasks"]}
    stages = [
        {"number": number, "version": 0, "task": tasks[name], "adapter": tasks[name]["adapter"]}
        for number, name in enumerate(router["tasks"])
    ]
    return manifest | {"router": router | {"stages": stages}}
