"""A command line whose mistakes end like any other of the user's."""

import argparse
from typing import NoReturn

from torchtitan_like.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the options.")
