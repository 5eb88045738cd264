import argparse
from pathlib import Path

from everlearn.cli import flags
from everlearn.cli.show import matrix_text
from everlearn.console import printable

_METHODS = {
    "seq-lora": "plain LoRA, trained on each task in turn",
    "anchored": "one set of weights, held where earlier inputs need them",
    "routed": "an adapter for each task, and a router",
}
_SETTINGS = {"epochs": 4, "batch_size": 16, "lr": 3e-3}
# These tasks' inputs are much alike, which takes a firmer hold than the default. Chosen on development rows.
_OPTIONS = {"anchored": {"strength": 50}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("everlearn-demo"), metavar="DIR", help="default: everlearn-demo"
    )
    parser.add_argument("--model", default="google/flan-t5-small", help="default: google/flan-t5-small")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.experiments.run import Plan, run_stream
    from everlearn.report import write_report

    print("A support desk learns three tasks in turn, and never sees a task's rows again. The rows are model-written.")
    for method, summary in _METHODS.items():
        plan = Plan(
            stream="demo", model=args.model, method=method, options=_OPTIONS.get(method, {}), settings=_SETTINGS
        )
        status = run_stream(plan, args.out / method, flags.hardware(args))
        print(f"\n{method}: {summary}\n\n{matrix_text(status)}", flush=True)
    page = write_report([args.out / method for method in _METHODS], args.out / "report.html")
    print("\nEach row is the accuracy after one more task. Read down a column to see what is kept.")
    print(printable(f"The report is {page}"))
    print(printable(f'Try: everlearn predict {args.out / "routed"} "my parcel never came"'))
