"""Suites' scores in a learner's folder. Each is measured once, and only like is stored beside like."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from everlearn import distributed
from everlearn.lm.predictor import Predictor
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.suites.suite import Suite

log = logging.getLogger(__name__)


def measure(
    suites: Sequence[Suite], folder: Folder, number: int, load: Callable[[], Predictor], shared: Path | None = None
) -> dict[str, dict[str, Any]]:
    """By suite, the result of stage `number`, whose model `load` gives if any is still to be measured.

    Stage 0 is the base model, whose results several learners may keep in the folder `shared`.
    """
    load, config, results = functools.cache(load), folder.config(), {}
    whose = f"stage {number}" if number else "base model"
    for suite in suites:
        column = _column(folder, suite)
        if (result := folder.general(number).get(column)) is None:
            cached = shared and shared / f"{config.fingerprint[:24]}-{suite.sha256[:24]}.json"
            # Another run may write it at any moment, and all the processes must take the same way.
            result = distributed.gather(files.read_json(cached) if cached and cached.exists() else None)[0]
            if result is None:
                result = suite.score(load(), whose)
                log.info("%s, %s: %.1f on %d rows", suite.name, whose, result["score"], result["rows"])
                if cached and distributed.rank() == 0:
                    files.write_json(cached, result)
            distributed.once(functools.partial(folder.write_general, number, column, result))
        results[suite.name] = {key: result[key] for key in ("score", "metric", "rows")}
    return results


def _column(folder: Folder, suite: Suite) -> str:
    """The suite's name, unless some stage holds a score under it from other rows."""
    marked = f"{suite.name}@{suite.sha256[:6]}"
    stored = [folder.general(number) for number in (0, *folder.stage_paths())]
    taken = any(found[suite.name].get("sha256") != suite.sha256 for found in stored if suite.name in found)
    return marked if taken or any(marked in found for found in stored) else suite.name
