"""The commands that look after a cluster's jobs and its store."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.wording import count

db = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Upgrade and merge stores.")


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

    code = submitting.submit([*command, *["--json"] * as_json], address, working_dir, store, follow)
    # Ray keeps one log for both streams, so the document is picked out of it.
    documents = re.findall(r"^(?:\[\]|\[\n.*?^\]|\{\n.*?^\})$", "".join(log), re.MULTILINE | re.DOTALL)
    if as_json and documents and code not in (2, 3):
        print(documents[-1])
    raise typer.Exit(code)


@db.command()
def upgrade(store: a.Store = None, as_json: a.Json = False) -> None:
    """Create a store's tables, or bring them up to date."""
    from tunefleet.api import stores

    done = stores.upgrade(store)
    if as_json:
        return output.show_json(done)
    change = "was already" if done["from"] == done["to"] else "is now"
    return output.show(f"{done['store']} {change} at schema {done['to']}.")


@db.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM")],
    destination: Annotated[str | None, typer.Argument(metavar="[TO]", help="Default: TUNEFLEET_STORE.")] = None,
    as_json: a.Json = False,
) -> None:
    """Merge one store into another. Of two winners for one key, the later stays current."""
    from tunefleet.api import stores

    gained = stores.copy(source, destination)
    if as_json:
        return output.show_json(gained)
    return output.show(f"Added {', '.join(count(number, name[:-1]) for name, number in gained.items())}.")
