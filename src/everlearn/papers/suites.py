"""Scores an item's finished runs on general-ability suites, so that it can share those runs with other items."""

import logging
import time

from everlearn.config import Hardware
from everlearn.learner.backends import open_backend
from everlearn.lm.suites.suite import Suite, suite_folder
from everlearn.papers.items import Item
from everlearn.papers.jobs import Job, Plan
from everlearn.runner.comparison_folder import ComparisonFolder
from everlearn.runner.stream_learner import StreamLearner

log = logging.getLogger(__name__)

_POLL_SECONDS = 10.0

SuiteScores = dict[tuple[Job, str], tuple[float, float]]
"""For each run and suite, the score before any training and after the last stage."""


def load_suites(item: Item, plan: Plan) -> list[Suite]:
    return [Suite(name, suite_folder(name, plan.suite_data, plan.data), plan.suite_size) for name in item.suites]


def score_suites(item: Item, plan: Plan, hardware: Hardware) -> SuiteScores:
    """Score each finished run. A score that a run has stored for the same rows is not measured again."""
    suites, scores = load_suites(item, plan), SuiteScores()

    def try_to_score(job: Job) -> bool:
        """Return False if another process is working on the run."""
        folder, path = ComparisonFolder(plan.comparison_path(job)), plan.run_path(job)
        with folder.claim(path) as claimed:
            if claimed and folder.result(path):
                backend = open_backend(path, hardware)
                learner, n_stages = StreamLearner(backend), len(backend.stages())
                after, before = (learner.score_suites(suites, number, folder.base_scores) for number in (n_stages, 0))
                scores.update({(job, name): (before[name]["score"], after[name]["score"]) for name in after})
            return claimed

    jobs = plan.jobs([item]) if suites else []
    while jobs := [job for job in jobs if not try_to_score(job)]:
        log.info("Waiting for another process, which is scoring %s.", jobs[0].label)
        time.sleep(_POLL_SECONDS)
    return scores
