"""Checking the thresholds that a caller sets on labels' probabilities."""

from collections.abc import Collection, Mapping
from numbers import Real

from everlearn.caller import argument, either
from everlearn.data.phrases import quoted
from everlearn.errors import InputError, UnknownNameError


def check_thresholds(thresholds: Mapping[str, float], labels: Collection[str]) -> None:
    example = either(shell="refund=0.2", python='{"refund": 0.2}')
    problem = f"{argument('threshold')} takes a label and a probability from 0 to 1, such as {example}."
    if not isinstance(thresholds, Mapping):
        raise InputError(problem, argument="threshold")
    for label, probability in thresholds.items():
        if label not in labels:
            advice = f"Choose from: {quoted(sorted(labels), 10)}."
            raise UnknownNameError("label", str(label), labels, advice, argument="threshold")
        if not (isinstance(probability, Real) and 0 <= float(probability) <= 1):
            raise InputError(problem, argument="threshold")
