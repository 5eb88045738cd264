"""Scores an item's finished runs on general-ability suites, so that it can share those runs with other items."""

import time

from everlearn.config import Hardware
from everlearn.learner.backends import open_backend
from everlearn.lm.suites.suite import Suite, check_suites, suite_folder
from everlearn.papers.items import Item
from everlearn.papers.jobs import Job, Plan
from everlearn.runner.comparison_folder import ComparisonFolder
from everlearn.runner.stream_learner import StreamLearner

_POLL_SECONDS = 1.0


def check_item_suites(item: Item, plan: Plan) -> None:
    for name in item.suites:
        check_suites([name], suite_folder(name, plan.suite_data, plan.data), plan.suite_size)


def score_suites(item: Item, plan: Plan, hardware: Hardware) -> None:
    """Score the untrained model and each run's last stage. Scores that are already stored are not measured again."""
    suites = [Suite(name, suite_folder(name, plan.suite_data, plan.data), plan.suite_size) for name in item.suites]

    def try_to_score(job: Job) -> bool:
        """Return False if another process is working on the run."""
        folder, path = ComparisonFolder(plan.comparison_path(job)), plan.run_path(job)
        with folder.claim(path) as claimed:
            if claimed and folder.result(path):
                backend = open_backend(path, hardware)
                for n_stages in (len(backend.stages()), 0):
                    StreamLearner(backend).score_suites(suites, n_stages, folder.base_scores)
            return claimed

    jobs = plan.jobs([item]) if suites else []
    while jobs := [job for job in jobs if not try_to_score(job)]:
        time.sleep(_POLL_SECONDS)
