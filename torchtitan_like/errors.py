"""How a mistake of the user's ends a program: one message, a non-zero status, no traceback."""

import difflib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_WAIT_FOR_FIRST_RANK_SECONDS = 15


class UserError(Exception):
    """Something the user can fix. The message names the key or file, the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest the closest known word, as a sentence to append to an error, if any is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def is_url(given: object) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+(:/|::)", str(given)))


def refuse_url(path: str | os.PathLike, name: str) -> None:
    """Refuse a URL, which would otherwise become a local folder such as `s3:`."""
    if is_url(path):
        scheme = str(path).partition(":")[0]  # the rest may have a password in it
        raise UserError(
            f"{name} is a URL ({scheme}://...), but it has to be a local or mounted path. Copy "
            "the files to or from there."
        )


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Report a full disk, or a folder that cannot be written, as a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror or error}. Make room or allow writing "
            "there, or choose another folder."
        ) from None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
            # Nearly always the node's first rank has the same error, and torchrun ends this
            # process when that one exits. If we outlive the wait, the error is ours alone.
            time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
        raise SystemExit(130) from None
