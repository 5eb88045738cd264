"""`everlearn demo` trains on the bundled example data, or copies that data for the tutorials."""

import argparse
from pathlib import Path

from everlearn.cli import flags
from everlearn.cli.status_text import matrix_text
from everlearn.config import Hardware
from everlearn.console import printable, table
from everlearn.errors import InputError
from everlearn.store.files import check_can_be_folder
from everlearn.store.folder import Folder

_EXAMPLES_FOLDER = Path(__file__).parents[1] / "data" / "demo"
_DEFAULT_MODEL = "google/flan-t5-small"
_SAMPLE_INPUTS = ("my parcel never came", "I was charged twice this month", "who won the world cup?")
_METHODS = {
    "seq-lora": "plain LoRA, trained on each task in turn",
    "anchored": "one set of weights, held where earlier inputs need them",
    "routed": "an adapter for each task, and a router",
}
_SETTINGS = {"epochs": 4, "batch_size": 16, "lr": 3e-3}
# The demo's tasks have similar inputs, so they need stronger anchoring than the default. Chosen on development rows.
_OPTIONS = {"anchored": {"strength": 50}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("everlearn-demo"),
        metavar="DIR",
        help="the folder for the learners and the report (default: everlearn-demo)",
    )
    parser.add_argument(
        "--files", type=Path, metavar="DIR", help="only copy the tutorials' example files to this folder"
    )
    parser.add_argument("--forgetting", action="store_true", help="see plain LoRA forget and other methods remember")
    parser.add_argument("--model", help=f"the language model to use; implies --forgetting (default: {_DEFAULT_MODEL})")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    if args.files and (args.forgetting or args.model):
        raise InputError("--files only copies the example files. Give it alone.", argument="files")
    if args.files:
        _copy_examples(args.files)
    elif args.forgetting or args.model:
        _forgetting_demo(args)
    else:
        _classifier_demo(args)


def _copy_examples(folder: Path) -> None:
    """Copy the example files into `folder`. Nothing is written if that would overwrite a different file."""
    examples = {
        folder / path.name: path.read_bytes() for path in sorted(_EXAMPLES_FOLDER.glob("*")) if path.suffix != ".md"
    }
    check_can_be_folder(folder)
    for path, content in examples.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise InputError(
                f"{path} is already there, with other content. Choose another folder.", argument="files", path=str(path)
            )
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in examples.items():
        path.write_bytes(content)
    print(printable(f"Wrote {len(examples)} files of model-written rows to {folder.resolve().name}/."))


def _classifier_demo(args: argparse.Namespace) -> None:
    """Learn new labels month by month, and answer a few inputs."""
    from everlearn.learner import Learner
    from everlearn.report import write_report
    from everlearn.streams import load_stream

    print("A support desk learns four labels a month, and never sees a month's rows again. The rows are model-written.")
    path, hardware = args.out / "desk", flags.values(args, Hardware)
    learner = Learner.open(path, **hardware) if Folder(path).exists() else Learner.create(path, **hardware)
    for month in load_stream("demo").entries:
        status = learner.learn(month.train, month.name, test=month.test)
    print(f"\n{matrix_text(status)}\n\nEach row is the accuracy after one more month, among all the labels so far.")
    print("The last is exactly what learning all the rows at once would give.\n")
    rows = []
    for text, answer in zip(_SAMPLE_INPUTS, learner.predict(_SAMPLE_INPUTS), strict=True):
        if answer["abstained"]:
            rows.append([text, "? (out of scope)"])
        else:
            rows.append([text, f"{answer['prediction']} ({answer['confidence']:.0%} sure)"])
    print(table(rows))
    print("\n" + printable(f"The report is {write_report(path, args.out / 'desk.html')}"))
    print(printable(f'Try: everlearn predict {path} "I cannot log in" --top 3'))
    print("To see a language model forget, and two methods that remember: everlearn demo --forgetting")


def _forgetting_demo(args: argparse.Namespace) -> None:
    """Run the demo stream with plain LoRA, which forgets, and with two methods that do not."""
    from everlearn.report import write_report
    from everlearn.runner.run import RunPlan, run_stream

    print("A support desk learns three tasks in turn, and never sees a task's rows again. The rows are model-written.")
    for method, summary in _METHODS.items():
        plan = RunPlan(
            stream="demo",
            model=args.model or _DEFAULT_MODEL,
            method=method,
            options=_OPTIONS.get(method, {}),
            settings=_SETTINGS,
        )
        status = run_stream(plan, args.out / method, flags.hardware(args))
        print(f"\n{method}: {summary}\n\n{matrix_text(status)}", flush=True)
    page = write_report([args.out / method for method in _METHODS], args.out / "report.html")
    print("\nEach row is the accuracy after one more task. Read down a column to see what is kept.")
    print(printable(f"The report is {page}"))
    print(printable(f'Try: everlearn predict {args.out / "routed"} "my parcel never came"'))
