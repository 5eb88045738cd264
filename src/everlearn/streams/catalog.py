"""The catalog of benchmarks: each one's files, authors, licence, prompt and metric."""

from dataclasses import dataclass, replace
from typing import Literal

NO_LICENCE = "none found"


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A task that a stream can name in place of the user's own files."""

    layout: Literal["classification", "trace", "gsm8k", "math", "nlupp", "clinc", "generated", "facts"]
    """The format of the files, which selects their reader in layouts.py."""
    folder: str
    """The files' location in the data folder. For the "generated" layout, the name of the skill to generate."""
    authors: str
    licence: str
    metric: str
    epochs: int = 1
    max_length: int = 512
    max_new_tokens: int = 50
    question: str | None = None
    """For classification, the question that precedes the list of labels. If None, the prompt lists no labels."""
    before_text: str = ""
    after_text: str = ""
    """TRACE's files hold whole prompts, with the input text between these markers. Code completion has neither."""
    half: int | None = None
    """If 0 or 1, train on only that half of the training file."""
    month: int = 0
    """For the "facts" layout, which block of the file's rows it is, counted from 0."""
    published: bool = True
    """Whether the prompts come from a paper. If not, the task is learned in the same way as a user's file."""


# O-LoRA's instructions, word for word.
_QUESTIONS = {
    "TC": "What is the topic of the following paragraph?",
    "SC": "What is the sentiment of the following paragraph?",
    "NLI": 'What is the logical relationship between the "sentence 1" and the "sentence 2"?',
    "QQP": 'Whether the "first sentence" and the "second sentence" have the same meaning?',
    "BoolQA": "According to the following passage, is the question true or false?",
    "MultiRC": "According to the following passage and question, is the candidate answer true or false?",
    "WiC": "Given a word and two sentences, whether the word is used with the same sense in both sentence?",
    "COPA": None,
}


def _classification(folder: str, authors: str, licence: str = NO_LICENCE) -> Benchmark:
    return Benchmark(
        layout="classification",
        folder=f"CL_Benchmark/{folder}",
        authors=authors,
        licence=licence,
        metric="exact_match",
        question=_QUESTIONS[folder.partition("/")[0]],
    )


def _trace(
    folder: str, authors: str, licence: str, metric: str, epochs: int, before_text: str = "", after_text: str = ""
) -> Benchmark:
    return Benchmark(
        layout="trace",
        folder=f"TRACE/{folder}",
        authors=authors,
        licence=licence,
        metric=metric,
        epochs=epochs,
        max_length=1024,
        # TRACE allows 512 tokens for every task, but where the answer is a letter or a number, 50 is plenty.
        max_new_tokens=50 if metric == "accuracy" else 512,
        before_text=before_text,
        after_text=after_text,
    )


def _with_halves(name: Literal["gsm8k", "math"], folder: str, authors: str) -> dict[str, Benchmark]:
    """Return a maths benchmark and its two halves, NAME-a and NAME-b."""
    whole = Benchmark(layout=name, folder=folder, authors=authors, licence="MIT", metric=name, max_new_tokens=512)
    return {name: whole, f"{name}-a": replace(whole, half=0), f"{name}-b": replace(whole, half=1)}


def _assistant_skill(
    layout: Literal["nlupp", "clinc", "generated"], folder: str, authors: str, licence: str, metric: str
) -> Benchmark:
    return Benchmark(layout=layout, folder=folder, authors=authors, licence=licence, metric=metric, published=False)


def _month_of_facts(month: int) -> Benchmark:
    return Benchmark(
        layout="facts",
        folder="facts",
        authors="zsRE: Levy et al. 2017; rewordings by De Cao et al. 2021",
        licence=NO_LICENCE,
        metric="exact_match",
        epochs=10,
        month=month,
        published=False,
    )


FACT_MONTHS, FACTS_PER_MONTH = 10, 50
_GENERATED_CREDIT = ("generated from model-written patterns", "everlearn's")
_NUMGLUE = ("Mishra et al. 2022", "ODC-By", "accuracy", 5, "\nQuestion:\n", "\nAnswer:")

# fmt: off
BENCHMARKS = {
    "dbpedia": _classification("TC/dbpedia", "DBpedia; Zhang et al. 2015", "CC BY-SA 3.0 and GFDL"),
    "yahoo": _classification("TC/yahoo", "Yahoo; Zhang et al. 2015"),
    "agnews": _classification("TC/agnews", "Gulli; Zhang et al. 2015"),
    "amazon": _classification("SC/amazon", "McAuley, Leskovec 2013; Zhang et al. 2015"),
    "yelp": _classification("SC/yelp", "Yelp; Zhang et al. 2015", "Yelp data set agreement"),
    "imdb": _classification("SC/IMDB", "Maas et al. 2011"),
    "sst-2": _classification("SC/SST-2", "Socher et al. 2013"),
    "mnli": _classification("NLI/MNLI", "Williams et al. 2018", "by genre: OANC, CC BY 3.0, CC BY-SA 3.0"),
    "cb": _classification("NLI/CB", "de Marneffe et al. 2019"),
    "rte": _classification("NLI/RTE", "Dagan et al. 2006 and later challenges"),
    "qqp": _classification("QQP/QQP", "Quora"),
    "boolqa": _classification("BoolQA/BoolQA", "Clark et al. 2019", "CC BY-SA 3.0"),
    "multirc": _classification("MultiRC/MultiRC", "Khashabi et al. 2018"),
    "wic": _classification("WiC/WiC", "Pilehvar, Camacho-Collados 2019"),
    "copa": _classification("COPA/COPA", "Roemmele et al. 2011"),
    "c-stance": _trace("C-STANCE", "Zhao et al. 2023", NO_LICENCE, "accuracy", 5, "\n文本：\n", "\n对象：\n"),
    "fomc": _trace("FOMC", "Shah et al. 2023", "CC BY-NC 4.0", "accuracy", 3, "\nText:\n", "\nStance:"),
    "meetingbank": _trace(
        "MeetingBank", "Hu et al. 2023", "CC BY-NC-ND 4.0", "rouge_l", 7,
        "\nMeeting transcripts:\n", "\nSummary:",
    ),
    "py150": _trace("Py150", "Raychev et al. 2016; Lu et al. 2021", NO_LICENCE, "edit_similarity", 5),
    "scienceqa": _trace(
        "ScienceQA", "Lu et al. 2022", "CC BY-NC-SA 4.0", "first_character", 3,
        "\n\nQuestion:\n", "\n\nChoices:\n",
    ),
    "numglue-cm": _trace("NumGLUE-cm", *_NUMGLUE),
    "numglue-ds": _trace("NumGLUE-ds", *_NUMGLUE),
    "20minuten": _trace(
        "20Minuten", "Rios et al. 2021", NO_LICENCE, "sari", 7, "\n\nParagraph:\n", "\n\nSimplification:"
    ),
    **_with_halves("gsm8k", "math/gsm8k", "Cobbe et al. 2021"),
    **_with_halves("math", "math/MATH", "Hendrycks et al. 2021"),
    "slots": _assistant_skill("nlupp", "support/nlupp-banking", "NLU++: Casanueva et al. 2022", "CC BY 4.0", "json"),
    "intent": _assistant_skill("clinc", "support/clinc150", "CLINC150: Larson et al. 2019", "CC BY 3.0", "accuracy"),
    "calls": _assistant_skill("generated", "calls", *_GENERATED_CREDIT, "tool_call"),
    "passive": _assistant_skill("generated", "passive", *_GENERATED_CREDIT, "accuracy"),
    **{f"facts-{month + 1}": _month_of_facts(month) for month in range(FACT_MONTHS)},
}
# fmt: on
