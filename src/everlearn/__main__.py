"""The `everlearn` program."""

# PYTHON_ARGCOMPLETE_OK
import gc
import sys


def run() -> int:
    """Run the command line in a process of its own."""
    # Importing PyTorch makes a great many objects that are never freed. By default, the garbage collector would spend
    # a fifth of a short command on scanning them, during the import and again at exit.
    gc.set_threshold(200_000)
    from everlearn.cli import main

    try:
        return main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    sys.exit(run())
