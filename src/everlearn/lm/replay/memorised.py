"""Protecting a task that was mostly memorised, such as a list of facts.

Only the real rows could rehearse such a task, and its test rows, which score low anyway, would not show the loss.
"""

from collections.abc import Mapping, Sequence

from everlearn.caller import argument
from everlearn.errors import ForgettingError
from everlearn.lm.planning import LanguageModelPlan
from everlearn.store.records import Score, Stage


def check_nothing_memorised(
    plan: LanguageModelPlan, stages: Sequence[Stage], scores: Mapping[str, Score], max_forget: float
) -> None:
    """Refuse to train on top of a memorised stage. `scores` are those after the last stage.

    No earlier stage needs checking, since the user has accepted its loss or has taught its rows again.
    """
    name, score = stages[-1].names[0], scores.get(stages[-1].names[0])
    is_learned_again = any(stages[-1].number in task.replaces for task in plan.tasks)
    if score and score.memorised_points > max_forget and not is_learned_again:
        raise ForgettingError(
            f"{name} was mostly memorised: it scores {score.taught_score:.1f} on its training rows and "
            f"{score.score:.1f} on unseen rows. Generated inputs cannot rehearse that, so each later task would lose "
            "more of it. Nothing was learned. To keep facts, learn them in a new folder with "
            f"{argument('method', 'routed')}. If only unseen inputs matter, give {argument('max_forget', 100)}.",
            unverifiable=name,
        )
