"""`unpooled site`: what a hospital's operator runs."""

import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from unpooled.cli.output import confirm
from unpooled.errors import InputError, StorageError

app = App(name="site", help="Set up a hospital's site, and control what leaves it.", sort_key=6)
Config = Annotated[Path, Parameter(help="The site's settings.")]
_HERE = Path("site.toml")


@app.command(sort_key=1)
def init(folder: Path, /, *, name: str, data: Path, columns: str) -> None:
    """Make a site's folder, with its settings, its private key and its log.

    Parameters
    ----------
    folder
        A new folder.
    name
        The site's name in the study.
    data
        Its file of patients.
    columns
        The columns that analysts may use, with commas between them.
    """
    from unpooled.site.settings import SiteFolder

    if not data.exists():
        raise InputError(f"There is no file {str(data)!r}.")
    site_folder = SiteFolder.create(
        folder, name, data, [column.strip() for column in columns.split(",") if column.strip()]
    )
    print(
        f"Wrote {site_folder.config}. Send the coordinator this line, which is not secret:", file=sys.stderr
    )
    print(f'{name} = "{site_folder.key().public}"')


@app.command(sort_key=2)
def trust(*, config: Config = _HERE, fingerprint: str | None = None) -> None:
    """Accept the roster in the site's kit, once the other sites have confirmed its fingerprint.

    Parameters
    ----------
    fingerprint
        The fingerprint that the other sites gave you. Without it, you are asked.
    """
    from unpooled.report.disclosure import describe_roster
    from unpooled.site import approvals
    from unpooled.site.settings import SiteFolder

    site_folder = SiteFolder(config)
    roster = approvals.offered_roster(site_folder)
    print(describe_roster(roster))
    if fingerprint is not None and "".join(
        filter(str.isalnum, fingerprint.lower())
    ) != roster.fingerprint.replace("-", ""):
        raise InputError("The kit's roster has another fingerprint. Don't trust it.")
    question = "Has every other site confirmed this fingerprint to you itself, not through the coordinator?"
    if fingerprint is not None or confirm(question, "--fingerprint"):
        with site_folder.log() as log:
            approvals.trust(log, roster)
        print("Trusted.")


@app.command(sort_key=3)
def check(*, config: Config = _HERE) -> None:
    """Read the site's data as analyses will, and list the columns on offer. Nothing leaves."""
    from unpooled.report.layout import table
    from unpooled.site.settings import SiteFolder
    from unpooled.site.site_data import column_report

    print(table(["column", "missing", "holds"], column_report(config.parent, SiteFolder(config).settings())))


@app.command(sort_key=4)
def approve(scope: str | None = None, /, *, config: Config = _HERE) -> None:
    """Show the scopes that wait for approval, and approve those that you accept. A plan's come together.

    Parameters
    ----------
    scope
        A scope's or a plan's code, to approve it without being asked.
    """
    from unpooled.report.disclosure import describe_bundle, describe_scope
    from unpooled.site import approvals
    from unpooled.site.settings import SiteFolder

    with SiteFolder(config).log() as log:
        entries = approvals.pending(log)
        waiting = approvals.bundles(entries)
        if scope is not None:
            waiting = [each for each in waiting if each.code == scope] or [
                approvals.Bundle(None, [each]) for each in entries if scope in (each.scope[:8], each.scope)
            ]
            if len(waiting) != 1:
                raise InputError(
                    f"No one scope {scope!r} waits. `unpooled site approve` lists those that do."
                )
        if not waiting:
            print("No scope waits for approval.")
        for bundle in waiting:
            print(describe_bundle(bundle))
            what = f"these {len(bundle.entries)} scopes" if bundle.entries[1:] else "it"
            if scope is None and not sys.stdin.isatty():
                print(f"To approve {what}: unpooled site approve {bundle.code}\n")
            elif scope is not None or confirm(f"Approve {what}?", "its code"):
                for entry in bundle.entries:
                    approvals.decide(log, entry, approve=True, shown=describe_scope(entry))
                print("Approved.\n")


@app.command(sort_key=5)
def revoke(scope: str | None = None, /, *, config: Config = _HERE) -> None:
    """Withdraw a scope's approval, or take it off the waiting list. Without a code, list the approvals."""
    from unpooled.report.disclosure import describe_scope
    from unpooled.site import approvals
    from unpooled.site.settings import SiteFolder

    with SiteFolder(config).log() as log:
        if scope is None:
            print("\n\n".join(map(describe_scope, approvals.standing(log))) or "No approval stands.")
            return
        entries = [*approvals.standing(log), *approvals.pending(log)]
        if not (named := {each.scope: each for each in entries if scope in (each.scope[:8], each.scope)}):
            raise InputError(f"No scope {scope!r} is approved or waiting.")
        for entry in named.values():
            approvals.decide(log, entry, approve=False)
        print("Revoked.")


@app.command(sort_key=6)
def answer(requests: Path, /, *, config: Config = _HERE, yes: bool = False, numbers: bool = False) -> None:
    """Show what would leave in answer to requests from an exchange folder, and write the replies you confirm.

    Parameters
    ----------
    requests
        A request's file, or a folder of them. Each reply goes beside its request.
    yes
        Write answers without asking. This approves no scope, and writes no refusal.
    numbers
        Also print every sum, as it is before masking.
    """
    from unpooled.report.disclosure import describe_reply, describe_scope
    from unpooled.site.server import SiteServer
    from unpooled.storage import write_whole
    from unpooled.transports import folder

    refused = 0
    with closing(SiteServer(config)) as site_server:
        if not folder.requests(requests, site_server.name):
            raise InputError(f"There is no file ending in .request in {str(requests)!r}.")
        paths = folder.unanswered(requests, site_server.name)
        for path in paths:
            if path.suffix != ".request":
                raise InputError(f"{str(path)!r} is not a request, whose name ends in .request.")
            entry = site_server.draft(folder.read(path))
            print(
                *([describe_scope(entry)] if entry.request else []), describe_reply(entry, numbers), sep="\n"
            )
            if entry.kind == "refused":
                refused += 1
                send = (
                    not yes
                    and entry.data != "approval"
                    and confirm("Tell the analyst of this refusal?", "--yes")
                )
            else:
                send = yes or confirm("Write this reply?", "--yes")
            if not send:
                site_server.withhold(entry)
                continue
            reply = site_server.release(entry)
            write_whole(folder.reply_to(path), reply)
            print(f"Wrote {folder.reply_to(path)}\n")
    if refused:
        raise InputError(f"{refused} of {len(paths)} requests were refused, for the reasons above.")
    if not paths:
        print("No request waits for an answer.")


@app.command(sort_key=7)
def serve(*, config: Config = _HERE, folder: Path | None = None) -> None:
    """Answer requests within approved scopes until stopped. The site connects outward only.

    Parameters
    ----------
    folder
        Watch this exchange folder, and connect to no server.
    """
    from unpooled.site import approvals, site_data
    from unpooled.site.server import SiteServer
    from unpooled.site.settings import SiteFolder
    from unpooled.storage import write_whole
    from unpooled.transports import folder as exchange

    site_folder = SiteFolder(config)
    with site_folder.log() as log:
        roster = approvals.trusted_roster(log)
        if folder is None and not (site_folder.kit() / "flare").is_dir():
            raise InputError("The kit names no server. Use `unpooled site answer`, or give --folder.")
    site_data.column_report(config.parent, site_folder.settings())
    print(
        f"Serving {site_folder.settings().name} for the study {roster.study}. Stop with Ctrl-C.",
        file=sys.stderr,
    )
    if folder is None:
        from unpooled.transports.flare.serve import serve_site

        approvals.offered_roster(site_folder)
        serve_site(site_folder.kit() / "flare", config)
        return
    with closing(SiteServer(config)) as site_server:
        while True:
            for path in exchange.unanswered(folder, site_server.name):
                write_whole(exchange.reply_to(path), site_server.handle(exchange.read(path)))
            time.sleep(exchange.PAUSE)


@app.command(sort_key=8)
def audit(
    entry: int | None = None, /, *, config: Config = _HERE, numbers: bool = False, expect: str | None = None
) -> None:
    """Verify the site's log and list its entries, or show one in full.

    Parameters
    ----------
    entry
        An entry's number.
    numbers
        Also print the entry's sums, as they were before masking.
    expect
        A last hash that you noted earlier. The log must still hold it, which shows that it was not cut back.
    """
    from unpooled.report.disclosure import describe_ledger, describe_reply, describe_scope
    from unpooled.report.layout import table
    from unpooled.site.settings import SiteFolder

    rows, hashes, chosen, charged = [], [], None, 0.0
    with SiteFolder(config).log() as log:
        for each in log.verified():
            rows.append([each.number, each.time, each.kind, each.analyst, each.scope[:8], each.run[:8]])
            rows[-1] += [each.round or "", len(each.reply) or ""]
            hashes.append(each.hash)
            charged += each.charged
            chosen = each if each.number == entry else chosen
    if expect is not None and expect.strip() not in hashes:
        raise StorageError("No entry has the hash that you expect. The log was cut back or rewritten.")
    if entry is not None and chosen is None:
        raise InputError(f"The log has no entry {entry}.")
    header = ["entry", "time", "event", "analyst", "scope", "run", "round", "bytes"]
    print(table(header, rows if chosen is None else [rows[chosen.number - 1]]))
    if chosen is not None:
        print(
            *([describe_scope(chosen)] if chosen.scope and chosen.request else []),
            *([] if chosen.kind == "approved" else [describe_reply(chosen, numbers)]),
            sep="\n",
        )
    print(
        *([f"\n{describe_ledger(charged, SiteFolder(config).settings().policy)}"] if charged else []), end=""
    )
    print(f"\nThe chain of {len(rows):,} entries is whole. Its last hash is {hashes[-1]}")
