"""Runs the `console` blocks of pages in an empty folder, with real models, and writes their output into the pages.

    python scripts/transcripts.py README.md docs/tutorials/labels.md

A command that is shown without output stays so, and output that ends in `...` is cut to the same number of lines.
A block with `title="NAME"` is first saved as that file. A comment `# exits with N` gives a command's status.
The tests play the same pages on tiny models.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

Run = Callable[[str], tuple[int, str]]
"""From a command to its exit status and output."""

_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.S | re.M)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)


class Shell:
    """One command may run in the background, until `kill %1`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, None

    def __call__(self, command: str) -> tuple[int, str]:
        if command.endswith("&"):
            self.job = subprocess.Popen(["bash", "-c", f"exec {command[:-1]}"], cwd=self.folder)
            return 0, ""
        if command == "kill %1":
            self.close()
            return 0, ""
        done = subprocess.run(["bash", "-c", command], cwd=self.folder, capture_output=True, errors="replace")
        return done.returncode, done.stdout + "".join(done.stderr.partition("error: ")[1:])

    def close(self) -> None:
        if self.job:
            self.job.terminate()
            self.job.wait()


def play(page: str, folder: Path, run: Run) -> str:
    """The page with what its commands print now."""

    def command(found: re.Match[str]) -> str:
        typed, shown = found[1], found[2].splitlines()
        status, output = run(typed.replace("\\\n", ""))
        if status != int((re.findall(r"# exits with (\d+)$", typed) or [0])[0]):
            raise RuntimeError(f"{typed} exited with {status}:\n{output}")
        lines = [line.rstrip() for line in output.splitlines()] if shown else []
        return "\n".join([f"$ {typed}", *([*lines[: len(shown) - 1], "..."] if shown[-1:] == ["..."] else lines), ""])

    def block(found: re.Match[str]) -> str:
        if name := found[2]:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(found[3], encoding="utf-8")
        return f"```console\n{_COMMAND.sub(command, found[3])}```" if found[1] == "console" else found[0]

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as temporary:
            (place := Path(temporary, "work")).mkdir()
            shell = Shell(place)
            try:
                path.write_text(play(path.read_text(encoding="utf-8"), place, shell), encoding="utf-8")
            finally:
                shell.close()
