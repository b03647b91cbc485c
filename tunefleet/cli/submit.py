"""The command ``submit``."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output

# A JSON document as `output.show_json` prints it: only its outermost brackets begin a line.
_JSON_DOCUMENT = re.compile(r"^(?:\[\]|\[\n.*?^\]|\{\n.*?^\})$", re.MULTILINE | re.DOTALL)


def submit(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="Such as: tune work.py:gemm M=256")],
    address: Annotated[
        str | None,
        typer.Option(
            "--address", "--ray", metavar="URL", help="The head's dashboard. Default: RAY_ADDRESS, or this host's."
        ),
    ] = None,
    working_dir: Annotated[Path, typer.Option(metavar="DIR", help="The folder to ship.")] = Path(),
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Run a tunefleet command on a Ray cluster, follow its log, and exit with its code."""
    from tunefleet.api import submitting

    log: list[str] = []

    def follow(text: str) -> None:
        log.append(text)
        print(output.printable(text), end="", flush=True, file=sys.stderr if as_json else sys.stdout)

    words = [*command, "--json"] if as_json else list(command)
    code = submitting.submit(words, address=address, folder=working_dir, store=store, log=follow)
    # Ray merges the job's stdout and stderr into one log, so the JSON has to be found in it.
    documents = _JSON_DOCUMENT.findall("".join(log))
    if as_json and documents and code not in output.EXIT_CODES_WITHOUT_JSON:
        print(documents[-1])
    raise typer.Exit(code)
