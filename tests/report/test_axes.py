import pytest
from matplotlib.figure import Figure

from everlearn.report.classifier import _set_score_range


@pytest.mark.parametrize("scores", [[0], [1.5], [95.4545], [100], [50.1, 50.2], [3, 99]])
def test_a_score_axis_has_distinct_ticks_between_0_and_100(scores):
    _set_score_range(axes := Figure().subplots(), scores)
    (low, high), labels = axes.get_ylim(), [label.get_text() for label in axes.get_yticklabels()]
    assert 0 <= low <= min(scores) and max(scores) <= high <= 100 and high - low >= 4
    assert len(set(labels)) == len(labels) and all(map(str.isdigit, labels))
