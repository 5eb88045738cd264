"""The classifier's errors that the command line can raise without waiting for PyTorch to load."""

from everlearn.caller import argument
from everlearn.errors import InputError


def free_text_error(task_name: str) -> InputError:
    return InputError(
        f"The answers of {task_name} are free text, which needs a language model. If they are labels, give "
        f"{argument('answers', 'labels')}. If not, make a learner with {argument('model')}, such as "
        "google/flan-t5-small.",
        argument="answers",
    )
