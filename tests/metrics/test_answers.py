import json
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.data.task import Example
from everlearn.errors import MissingExtraError, UnknownNameError
from everlearn.metrics.answers import METRICS, check_metric, score_answer
from everlearn.metrics.maths import last_boxed

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def sentences(*words):
    return st.lists(st.sampled_from(words), max_size=10).map(" ".join)


def score(metric, prediction, answer, text=""):
    return score_answer(metric, prediction, Example(text, answer))


@cache
def lcs(a, b):
    if not a or not b:
        return 0
    return 1 + lcs(a[1:], b[1:]) if a[0] == b[0] else max(lcs(a[1:], b), lcs(a, b[1:]))


@pytest.mark.parametrize(
    ("metric", "prediction", "answer", "expected"),
    [
        ("exact_match", "  science &\nMATHEMATICS.", "Science & Mathematics", 100),
        ("exact_match", "very negative", "negative", 0),
        ("exact_match", "the film", "film", 0),
        ("exact_match", "1.5", "15", 100),
        ("accuracy", "1.5", "15", 0),
        ("accuracy", "-3", "3", 0),
        ("accuracy", "b", "B", 0),
        ("accuracy", " B\n", "B", 100),
        ("first_character", " B\nSheep are woolly.", "B\nAnother reason.", 100),
        ("first_character", "A\nSame reason.", "B\nSame reason.", 0),
        ("first_character", "", "B", 0),
        ("text_overlap", "the cat sat", "The cat quietly sat down.", 75),
        ("text_overlap", "running", "runs", 0),
        ("text_overlap", "我喜欢猫", "我喜欢狗", 75),
        ("text_overlap", "किताब", "कातिब", 0),
        ("text_overlap", "👍", "👍", 100),
        ("text_overlap", "", "👍", 0),
        ("rouge_l", "running", "runs", 100),
        ("edit_similarity", "kitten", "sitting", 62),
        (
            "edit_similarity",
            "f ( 0 , '' , 'a' , 7 )",
            "f ( <NUM_LIT> , '<STR_LIT>' , '<CHAR_LIT:a>' , <NUM_LIT:7> )",
            100,
        ),
        ("gsm8k", "So 2 + 3.\n#### 1200.0", "Work.\n#### 1,200", 100),
        ("gsm8k", "#### 12\nQuestion: and 7?\n#### 7", "#### 12", 100),
        ("gsm8k", "12 in all. #### 7", "#### 12", 0),
        ("gsm8k", "3 boxes cost $1,200.", "#### 1200", 100),
        ("gsm8k", "It is -$5", "#### -5", 100),
        ("gsm8k", "#### 5", "#### -5", 0),
        ("gsm8k", "8-5", "#### -5", 0),
        ("gsm8k", "no idea", "no number", 0),
        ("math", r"\boxed{1} no, \boxed{\frac{\sqrt{2}}{3}}.", r"#### \dfrac{\sqrt2}{3}", 100),
        ("math", r"\boxed{1} #### 2", r"\boxed{2}", 100),
        ("math", r"\boxed{2", r"\boxed{2}", 0),
        ("math", r"so $\boxed 2$.", r"\boxed{2}", 100),
        ("math", "", "", 0),
    ],
)
def test_worked_examples(metric, prediction, answer, expected):
    assert score(metric, prediction, answer) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["text_overlap", "rouge_l"])
@pytest.mark.parametrize("text", ["今天天气很好。", "Καλημέρα κόσμε", "สวัสดีครับ", "Grüße aus Zürich"])
def test_identical_text_scores_100_in_any_script(metric, text):
    assert score(metric, text, text) == 100
    assert score(metric, "other", text) == 0


english = sentences("The", "the", "runs", "running", "has", "ha", "ties", "tie", "1.5", "a_b", "it's", "?", "\n")


@quick
@given(english, english)
def test_overlap_matches_rouge_score(prediction, answer):
    rouge = pytest.importorskip("rouge_score.rouge_scorer")
    stemmed, plain = (
        100 * rouge.RougeScorer(["rougeL"], use_stemmer=stem).score(answer, prediction)["rougeL"].fmeasure
        for stem in (True, False)
    )
    assert score("rouge_l", prediction, answer) == pytest.approx(stemmed)
    if any(map(str.isalnum, answer)):
        assert score("text_overlap", prediction, answer) == pytest.approx(plain)


@quick
@given(st.text("abc(", max_size=9), st.text("abc(", min_size=1, max_size=9))
def test_edit_similarity_is_the_rounded_share_of_common_characters(prediction, answer):
    exact = 100 * 2 * lcs(prediction, answer) / (len(prediction) + len(answer))
    assert score("edit_similarity", prediction, answer) == pytest.approx(round(exact))


def test_sari_matches_the_example_of_hugging_faces_wiki_split_metric():
    source, answer = "About 95 species are currently accepted.", "About 95 species are currently known."
    assert score("sari", "About 95 you now get in.", answer, source) == pytest.approx(21.805555555555557)


@quick
@given(*[sentences("a", "b", "c")] * 3)
def test_sari_matches_a_literal_version(source, prediction, answer):
    def mean(values):
        return sum(values) / len(values) if values else 1

    def f1(p, r):
        return 2 * p * r / (p + r) if p + r else 0

    parts = []
    for n in range(1, 5):
        s, c, r = (
            list(zip(*(text.split()[i:] for i in range(n)), strict=False)) for text in (source, prediction, answer)
        )
        counts = [(s.count(g), c.count(g), r.count(g)) for g in set(s + c + r)]
        keep_precision = mean([min(x, y, z) / min(x, y) for x, y, z in counts if x and y])
        keepable = sum(min(x, z) for x, _, z in counts)
        keep_recall = sum(map(min, counts)) / keepable if keepable else 1
        delete = mean([max(x - y - z, 0) / (x - y) for x, y, z in counts if x > y])
        add_precision = mean([z > 0 for x, y, z in counts if y and not x])
        add_recall = mean([y > 0 for x, y, z in counts if z and not x])
        parts += [f1(keep_precision, keep_recall), delete, f1(add_precision, add_recall)]
    assert score("sari", prediction, answer, source) == pytest.approx(100 * mean(parts) if prediction else 0)


EXPRESSIONS = [
    *(r"\frac{1}{2}", r"\frac12", r"\tfrac1{2}", "1/2", "0.5", ".5", r"x = \dfrac{1}{2}"),
    *("2/4", r"\frac{2}{4}"),
    *("30", r"30^\circ", r"30^{\circ}", r"\$30", r"30\%", r"30\text{ cm}", "3 0", "-30", "300", "x+y=30"),
    *(r"\sqrt3", r"\sqrt{3}", r"\sqrt[3]{3}", r"\left(1, 2\right)", "(1,2)", "(2,1)", r"1,\!000", "1,000"),
]  # fmt: skip


def test_math_agrees_with_the_evaluation_harness():
    harness = pytest.importorskip("lm_eval.tasks.hendrycks_math.utils")
    for a in EXPRESSIONS:
        for b in EXPRESSIONS:
            assert score("math", rf"\boxed{{{a}}}", f"#### {b}") == 100 * harness.is_equiv(a, b), (a, b)


def test_real_boxed_answers_are_those_the_evaluation_harness_finds(shared_data):
    harness = pytest.importorskip("lm_eval.tasks.hendrycks_math.utils")
    for line in (shared_data / "math/MATH/test.jsonl").read_bytes().splitlines():
        solution = json.loads(line)["solution"]
        assert last_boxed(solution) == harness.remove_boxed(harness.last_boxed_only_string(solution))


@pytest.mark.parametrize("metric", METRICS)
@quick
@given(prediction=st.text() | sentences("####", r"\boxed{", "}", "\\", "-", "1", "."), text=st.text())
def test_any_prediction_scores_within_range_and_the_answer_scores_100(metric, prediction, text):
    answer = f"{text}\n#### 4".lstrip("#")
    assert 0 <= score(metric, prediction, answer, text) <= 100
    assert score(metric, answer, answer) == 100


def test_an_unknown_metric_gets_the_nearest_name():
    with pytest.raises(UnknownNameError) as error:
        check_metric("rougeL")
    assert error.value.suggestion == "rouge_l"


@pytest.mark.parametrize(("metric", "package"), [("rouge_l", "nltk"), ("sari", "sacrebleu")])
def test_a_missing_extra_is_named_and_the_default_needs_none(monkeypatch, metric, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(MissingExtraError) as error:
        check_metric(metric)
    assert error.value.extra == "metrics"
    assert score("text_overlap", "yes", "yes") == 100
