"""A ridge classifier on random features, which is solved from running sums and needs no row again."""

from everlearn.components.head.calibration import CALIBRATION_ROWS, is_probe
from everlearn.components.head.head import Head, Probe, Scores, solve
from everlearn.components.head.ridge import choose_ridge
from everlearn.components.head.sums import Labels, Lift, Sums

__all__ = ["CALIBRATION_ROWS", "Head", "Labels", "Lift", "Probe", "Scores", "Sums", "choose_ridge", "is_probe", "solve"]
