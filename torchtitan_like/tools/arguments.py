"""A command line whose mistakes end like any other of the user's."""

import argparse
from typing import NoReturn

from torchtitan_like.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the options.")


def split_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split a command's own arguments from the trainer's --section.key flags, which go last."""
    dotted = (i for i, word in enumerate(argv) if word[:2] == "--" and "." in word.split("=")[0])
    first = next(dotted, len(argv))
    return argv[:first], argv[first:]
