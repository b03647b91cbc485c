"""The commands ``db upgrade``, ``db copy`` and ``db prune``."""

from typing import Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.wording import count

db = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Upgrade, merge and prune stores.")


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


@db.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Keep everything newer than this, such as 90d.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count what would be deleted, and change nothing.")
    ] = False,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Delete the old rows that no current answer, ban or open regression needs."""
    from tunefleet.api import stores

    done = stores.prune(older_than, store=store, dry_run=dry_run)
    if as_json:
        output.show_json(done)
    elif total := sum(done.deleted.values()):
        output.table(
            ("table", "rows"), [(name, f"{rows:,}") for name, rows in done.deleted.items() if rows], right=("rows",)
        )
        output.show(f"{'Would delete' if dry_run else 'Deleted'} {count(total, 'row')} from before {done.before}.")
    else:
        output.show(f"Nothing from before {done.before} can be deleted.")
    if done.freed_bytes and not as_json:
        output.show(f"The file is {done.freed_bytes / 1e6:,.1f} MB smaller.")
    for note in done.notes:
        output.say(note)
