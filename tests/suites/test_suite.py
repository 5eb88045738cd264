"""General ability. The rows are made up, and stored in the format of each suite's original files."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import yaml

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.lm.suites import suite as suite_module
from everlearn.lm.suites.suite import Suite
from everlearn.runner.run import RunPlan, run_stream

pytest.importorskip("lm_eval")

from everlearn.components.routing import Route
from everlearn.lm.suites.harness_model import HarnessModel

CPU = ("--device", "cpu", "--precision", "fp32")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lines(records):
    return "\n".join(map(json.dumps, records))


@pytest.fixture
def data(tmp_path):
    root = tmp_path / "data"
    for subject in ("anatomy", "virology"):
        for split, count in (("test", 6), ("dev", 5)):
            write(path := root / f"unseen/mmlu/{split}/{subject}_{split}.csv", "")
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(
                    [f"{split} {i},\nwhich?", "None", "wolf", "lime", "pony", "ABCD"[i % 4]] for i in range(count)
                )
    examples = [{"input": f"not {i} is", "target": "True"} for i in range(3)]
    write(root / "unseen/bbh/boolean_expressions.json", json.dumps({"examples": examples}))
    question = {"passage": None, "question": "Which?", "options": ["(A)lime", "(B)wolf"], "label": "B"}
    write(root / "unseen/agieval/sat-math.jsonl", lines([question] * 2))
    sums = [{"question": f"{i}+1?", "answer": f"So.\n#### {i + 1}"} for i in range(8)]
    write(root / "math/gsm8k/train.jsonl", lines(sums[2:]))
    write(root / "math/gsm8k/test.jsonl", lines(sums[:2]))
    return root


@pytest.fixture(scope="module")
def trained_folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites") / "learner"
    learner = Learner.create(folder, tiny_model("llama"), "seq-lora", **tiny.CPU)
    learner.learn(tiny.rows("fruit"), "fruit", test=tiny.rows("fruit", 2, 1), epochs=2, lr=0.01)
    return folder


@pytest.fixture
def learner(trained_folder, tmp_path):
    return Learner.open(shutil.copytree(trained_folder, tmp_path / "learner"), **tiny.CPU)


@pytest.fixture
def scored(monkeypatch):
    """Records the model label of each score that is computed, and not read from the folder."""
    calls, score = [], Suite.score
    monkeypatch.setattr(Suite, "score", lambda self, *given: calls.append(given[1]) or score(self, *given))
    return calls


def make_requests(*arguments):
    return [SimpleNamespace(args=args, task_name=None, doc_id=None) for args in arguments]


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_it_answers_as_the_harness_own_model_does(tiny_model, kind):
    from lm_eval.models.huggingface import HFLM

    method = tiny.method_on(tiny_model(kind), "seq-lora")
    tiny.teach(method, "fruit")
    adapter = HarnessModel(tiny.predictor_of(method), "test")
    reference = HFLM(pretrained=method.backbone.model, tokenizer=method.backbone.tokens.tokenizer)
    contexts = ["taste this mango", "look there " * 40, "hand over:\n"]
    pairs = make_requests(*((c, a) for c in contexts for a in (" lime", " wolf", " lime wolf", " lime pony", "zq")))
    for actual, expected in zip(adapter.loglikelihood(pairs), reference.loglikelihood(pairs), strict=True):
        assert tuple(actual) == (pytest.approx(expected[0], abs=1e-3), expected[1])
    texts = make_requests(("mango honey " * 5,), ("lemon",))
    assert adapter.loglikelihood_rolling(texts) == pytest.approx(reference.loglikelihood_rolling(texts), 1e-4)
    free = adapter.generate_until(make_requests((contexts[0], {"until": [], "max_gen_toks": 12})))[0]
    for until in (["never"], [free[len(free) // 2 :][:2]]):
        prompts = make_requests(*((context, {"until": until, "max_gen_toks": 12}) for context in contexts))
        for actual, expected in zip(adapter.generate_until(prompts), reference.generate_until(prompts), strict=True):
            # HFLM lets an encoder-decoder run past its limit, by the length of the prompt.
            assert actual == (expected[: max(len(actual), 12)] if kind == "t5" else expected)


def test_a_question_is_routed_without_its_answers_and_an_unrelated_one_goes_to_the_base_model(tiny_model):
    routed, base = (tiny.method_on(tiny_model("llama"), "routed") for _ in range(2))
    tiny.teach(routed, "fruit")
    routed, base, seen = tiny.predictor_of(routed), tiny.predictor_of(base), []
    routes = [Route(routed.router.stages[0]), Route(None)]
    routed.router.route = lambda features, abstain: seen.append(len(features.means)) or routes
    pairs = make_requests(*((context, answer) for context in ("taste", "look") for answer in (" lime", " wolf")))
    actual, plain = (HarnessModel(predictor, "test").loglikelihood(pairs) for predictor in (routed, base))
    assert seen == [2]
    assert [log_prob for log_prob, _ in actual[2:]] == pytest.approx([log_prob for log_prob, _ in plain[2:]], abs=1e-5)
    assert abs(actual[0][0] - plain[0][0]) > 1e-3


def test_right_answers_score_100_on_every_suite_and_wrong_ones_0(data, tiny_model, monkeypatch):
    method = tiny.method_on(tiny_model("llama"), "seq-lora")

    def likelihood(request):
        right = "ABCD"[request.doc["answer"]] if "answer" in request.doc else "(B)wolf"
        return sign * (request.args[1].strip() == right), False

    def text(request):
        right = request.doc.get("target") or f"It is {request.doc['answer'][-1]}."
        return f" {right}" if sign > 0 else " 77"

    monkeypatch.setattr(HarnessModel, "loglikelihood", lambda _, asked: [*map(likelihood, asked)])
    monkeypatch.setattr(HarnessModel, "generate_until", lambda _, asked: [*map(text, asked)])
    for name, rows in {"mmlu": 12, "bbh": 3, "gsm8k": 2, "agieval": 2}.items():
        suite = Suite(name, data)
        for sign in (1, -1):
            result = suite.score(tiny.predictor_of(method), "test")
            assert (name, result["score"], result["rows"]) == (name, 100 * (sign > 0), rows)


def test_every_model_is_asked_the_same_prompts(data, tiny_model, monkeypatch):
    asked = []

    def record(_, requests):
        asked.append([request.args[0] for request in requests])
        return ["1"] * len(requests)

    monkeypatch.setattr(HarnessModel, "generate_until", record)
    method, suite = tiny.method_on(tiny_model("llama"), "seq-lora"), Suite("gsm8k", data)
    for scorer in (suite, suite, Suite("gsm8k", data)):
        scorer.score(tiny.predictor_of(method), "test")
    assert asked[0] == asked[1] == asked[2]
    assert asked[0][0].count("Question:") == 6


def test_a_sample_is_spread_over_the_tasks_and_lies_within_a_larger_one(data):
    small, large = (Suite("mmlu", data, size) for size in (4, 9))
    assert sorted(map(len, large.samples.values())) == [4, 5]
    assert all(len(rows) == 2 and set(rows) < set(large.samples[key]) for key, rows in small.samples.items())
    assert Suite("mmlu", data / "unseen", 4).sha256 == small.sha256 != large.sha256


def test_the_command_scores_once_and_never_pairs_unlike_rows(cli, learner, data, tmp_path, scored):
    command = ("evaluate", tmp_path / "learner", "--suite", "mmlu,agieval", "--suite-data", data, *CPU)
    status, out, _ = cli(*command, "--suite-size", 4)
    assert (status, out.split()[:3], scored) == (0, ["suite", "metric", "rows"], ["base model"] * 2 + ["stage 1"] * 2)
    again = json.loads(cli(*command, "--suite-size", 4, "--json")[1])
    assert len(scored) == 4
    general = learner.status()["general"]
    assert again["mmlu"] == {
        "score": general["stages"][0]["mmlu"]["score"],
        "base": general["base"]["mmlu"]["score"],
        "metric": "acc",
        "rows": 4,
    }
    learner.learn(tiny.rows("beasts"), "beasts", test=tiny.rows("beasts", 2, 1), epochs=1)
    learner.evaluate_suite("mmlu", data=data, size=5)
    path = data / "unseen/mmlu/dev/anatomy_dev.csv"
    path.write_text(path.read_text().replace("wolf", "tiger"))
    learner.evaluate_suite(["mmlu"], data=data, size=4)
    after = learner.status()["general"]
    assert after["stages"][0] == general["stages"][0]
    assert len(after["stages"][1]) == 2 and "mmlu" not in after["stages"][1]
    for name, result in after["stages"][1].items():
        assert result["sha256"] == after["base"][name]["sha256"]


def test_the_first_suite_on_an_old_learner_upgrades_it_and_scores_it(data, tmp_path, monkeypatch):
    monkeypatch.chdir(stored := Path(__file__).parents[1] / "fixtures/format_2")
    learner = Learner.open(shutil.copytree(stored / "routed", tmp_path / "old"), **tiny.CPU)
    assert learner.evaluate_suite("mmlu", data=data, size=2)["mmlu"]["rows"] == 2


def test_any_task_of_the_harness_works_by_name_or_by_file(learner, tmp_path):
    write(tmp_path / "own/rows.jsonl", lines(tiny.rows("fruit", 6, 2)))
    definition = {
        "task": "tastes",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "own/rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_target": "label",
        "doc_to_choice": ["sweet", "sour"],
    }
    write(tmp_path / "own/tastes.yaml", yaml.safe_dump(definition))
    by_name = learner.evaluate_suite("tastes", data=tmp_path / "own")
    assert (by_name["tastes"]["metric"], by_name["tastes"]["rows"]) == ("acc", 6)
    assert learner.evaluate_suite([tmp_path / "own/tastes.yaml"]) == by_name


@pytest.fixture
def few_harness_tasks(monkeypatch):
    """Listing all of the harness's tasks takes seconds."""
    real = suite_module._harness_manager
    listed = SimpleNamespace(all_tasks=["hellaswag"])
    monkeypatch.setattr(suite_module, "_harness_manager", lambda folder: real(folder) if folder else listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a FILE"),
        (("rows.csv", "--suite", "mmlu"), "either a FILE"),
        (("rows.csv", "--suite-size", 3), "--suite-size goes only with --suite"),
        (("--suite", "mmlu", "--task", "fruit"), "--task goes only with a FILE"),
        (("--suite", ","), "at least one suite"),
        (("--suite", "mmlu,helaswag", "--suite-data", "data"), "Did you mean 'hellaswag'?"),
        (("--suite", "mmlu", "--suite-size", 0), "at least 1"),
        (("--suite", "mmlu", "--suite-data", "nowhere"), "is not a folder"),
        (("--suite", "gsm8k", "--suite-data", "data/unseen"), "does not hold gsm8k"),
        (("--suite", "mmlu,bbh", "--suite-data", "data"), "snarks.json could not be read"),
        (("--suite", "missing.yaml"), "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_scoring(
    cli, learner, data, tmp_path, monkeypatch, scored, few_harness_tasks, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write(data / "unseen/bbh/snarks.json", "{")
    status, out, errors = cli("evaluate", "learner", *arguments)
    assert (status, out, scored) == (2, "", [])
    assert message in errors


@pytest.fixture
def stream(tmp_path):
    for task in ("fruit", "beasts"):
        write(tmp_path / f"{task}.jsonl", lines(tiny.rows(task, 12)))
    write(tmp_path / "s.yaml", "tasks:\n  - train: fruit.jsonl\n  - train: beasts.jsonl\n")
    return str(tmp_path / "s.yaml")


def test_a_run_scores_the_end_and_later_fills_in_each_stage(cli, stream, data, tiny_model, tmp_path, scored):
    command = ("run", stream, "--out", tmp_path / "run", "--model", tiny_model("llama"), "--epochs", 1, *CPU)
    command += ("--suite", "mmlu", "--suite-data", data, "--suite-size", 3)
    general = json.loads(cli(*command, "--suite-when", "end", "--json")[1])["general"]
    assert [list(actual) for actual in general["stages"]] == [[], ["mmlu"]]
    assert "general ability" in cli(*command)[1]
    assert scored == ["base model", "stage 2", "stage 1"]


def test_runs_share_the_base_model_s_score_and_check_names_first(
    stream, data, tiny_model, tmp_path, scored, few_harness_tasks
):
    def run(method, suite):
        plan = RunPlan(
            stream=stream, model=tiny_model("t5"), method=method, settings={"epochs": 1}, data=data, suite=(suite,)
        )
        return run_stream(plan, tmp_path / method, Hardware(**tiny.CPU), base_scores=tmp_path / "shared")

    with pytest.raises(InputError, match="Did you mean 'agieval'"):
        run("seq-lora", "agi-eval")
    assert not (tmp_path / "seq-lora").exists()
    first, second = (run(method, "agieval")["general"] for method in ("seq-lora", "prog-prompt"))
    assert first["base"] == second["base"] != {}
    assert scored == ["base model", "stage 1", "stage 2", "stage 1", "stage 2"]


@tiny.needs_cuda
def test_a_gpu_gives_the_cpus_scores(learner, data, tmp_path):
    on_gpu = Learner.open(shutil.copytree(tmp_path / "learner", tmp_path / "copy"), **tiny.CUDA)
    names = "mmlu,bbh,agieval"
    assert on_gpu.evaluate_suite(names, data=data) == learner.evaluate_suite(names, data=data)
