"""Scoring a learner on general-ability suites. A stored result is reused if it came from the same rows."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from everlearn import distributed
from everlearn.data.phrases import counted
from everlearn.lm.predictor import Predictor
from everlearn.lm.suites.suite import Suite
from everlearn.store import files
from everlearn.store.folder import Folder

log = logging.getLogger(__name__)


def measure(
    suites: Sequence[Suite], folder: Folder, number: int, load: Callable[[], Predictor], cache: Path | None = None
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each suite's name, the name to store its result under, and its result after stage `number`.

    `load` is called only if a result is missing. Stage 0 is the base model, whose results several learners may share
    in the folder `cache`.
    """
    load, fingerprint = functools.cache(load), folder.config().fingerprint
    model = f"stage {number}" if number else "base model"
    for suite in suites:
        column = _column(folder, suite)
        if (result := folder.general(number).get(column)) is None:
            cached = cache / f"{fingerprint[:24]}-{suite.sha256[:24]}.json" if cache else None
            # Another run may write that file at any moment, and all processes must agree on whether it exists.
            result = distributed.gather(files.read_json(cached) if cached and cached.exists() else None)[0]
            if result is None:
                result = suite.score(load(), model)
                log.info("%s, %s: %.1f on %s", suite.name, model, result["score"], counted(result["rows"], "row"))
                if cached and distributed.rank() == 0:
                    files.write_json(cached, result)
        yield suite.name, column, result


def _column(folder: Folder, suite: Suite) -> str:
    """Use the suite's name, unless a stage holds a result from other rows under it. Then add a hash of the rows."""
    marked = f"{suite.name}@{suite.sha256[:6]}"
    stored = [folder.general(number) for number in (0, *folder.stage_paths())]
    is_taken = any(results[suite.name].get("sha256") != suite.sha256 for results in stored if suite.name in results)
    return marked if is_taken or any(marked in results for results in stored) else suite.name
