"""The commands ``db upgrade`` and ``db copy``."""

from typing import Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.wording import count

db = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Upgrade and merge stores.")


@db.command()
def upgrade(store: a.Store = None, as_json: a.Json = False) -> None:
    """Create a store's tables, or bring them up to date."""
    from tunefleet.api import stores

    done = stores.upgrade(store)
    if as_json:
        output.show_json(done)
    else:
        change = "was already" if done["from"] == done["to"] else "is now"
        output.show(f"{done['store']} {change} at schema {done['to']}.")


@db.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM")],
    destination: Annotated[str | None, typer.Argument(metavar="[TO]", help="Default: TUNEFLEET_STORE.")] = None,
    as_json: a.Json = False,
) -> None:
    """Merge one store into another. If both have a winner for a key, the more recently tuned one is used."""
    from tunefleet.api import stores

    gained = stores.copy(source, destination)
    if as_json:
        output.show_json(gained)
    else:
        counts = [count(number, table.removesuffix("s")) for table, number in gained.items()]
        output.show(f"Added {', '.join(counts)}.")
