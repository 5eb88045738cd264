"""`everlearn completion` prints a script for tab completion."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = 'In ~/.bashrc: eval "$(everlearn completion bash)"'


def main(args: argparse.Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["everlearn"], shell=args.shell))
