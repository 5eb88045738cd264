"""The defaults are the best trials in experiments/results/."""

from dataclasses import asdict
from pathlib import Path

import pytest
import tiny

from everlearn.report.sources import find_runs

RESULTS = Path(__file__).parents[2] / "experiments/results"
T5_SMALL_EMBEDDING_RMS = 23.2
# Our own options, which these trials ran without.
PAPERS_FORM = {"sparta": {"anchoring": 0.0}, "cp-rank": {"anchoring": 0.0, "ridge": 1e-8}}


def rate_of(run):
    return run.settings["lr"] * run.settings["lr_scale"]


def best_trials():
    """Of two that score the same, the one with the lower rate."""
    runs = find_runs([RESULTS / f"{name}.json" for name in ("tuning", "tuning-baselines", "tuning-rivals")])
    return {run.label.split()[0]: run for run in sorted(runs, key=lambda run: (run.summary()["fp"], -rate_of(run)))}


BEST = best_trials()


@pytest.mark.parametrize("label", sorted(BEST))
def test_a_methods_defaults_on_a_small_t5_are_those_of_its_best_trial(label, tiny_model):
    run = BEST[label]
    # EWC's trials measure the Fisher on fewer rows than its default, to save time.
    variant = {key: value for key, value in run.options.items() if key in ("weights", "fisher_rows")}
    method = tiny.method_on(tiny_model("t5"), run.method, **variant)
    if method.traits.trains == "prompts":
        method.soft_prompts.scale = T5_SMALL_EMBEDDING_RMS
    assert method.learning_rate() == pytest.approx(rate_of(run), rel=0.02)  # a prompt's is rounded to two digits
    # On a benchmark, `auto` is the model's own states, which the trials read.
    tried = (
        {"rehearsal": None if run.method == "anchored" else 0.0, "generative_replay": 0, "sample_tokens": 128}
        | PAPERS_FORM.get(run.method, {})
        | run.options
        | ({"encoder": "auto"} if run.method == "routed" else {})
    )
    assert asdict(method.options) == tried


@pytest.mark.parametrize(
    ("name", "kind", "width", "rate"),
    [
        ("anchored", "t5", 1024, 1.5e-3),
        ("anchored", "t5", 4096, 1e-3),
        ("anchored", "llama", 4096, 1.25e-4),
        ("routed", "llama", 4096, 3.75e-4),
        ("ewc", "t5", 1024, 1.5e-4),
        ("ewc", "t5", 4096, 1e-4),
        ("ewc", "llama", 576, 5e-5),
        ("ewc", "llama", 4000, 1e-5),
    ],
)
def test_the_default_rate_falls_with_the_width(name, kind, width, rate, tiny_model):
    method = tiny.method_on(tiny_model(kind), name)
    method.backbone.width = width
    assert method.learning_rate() == pytest.approx(rate)


@pytest.mark.parametrize(("kind", "targets"), [("t5", "qv"), ("llama", "all")])
def test_routed_adapts_all_linear_layers_only_on_a_decoder(kind, targets, tiny_model):
    for options, expected in [({}, targets), ({"targets": "qv"}, "qv"), ({"targets": "all"}, "all")]:
        method = tiny.method_on(tiny_model(kind), "routed", **options)
        assert [lora.layer for lora in method.loras] == method.backbone.layers(expected)
