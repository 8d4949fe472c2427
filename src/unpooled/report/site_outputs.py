"""What left each site, from the analyst's side. A site's own log has every byte."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from unpooled.queries.scope import reachable
from unpooled.report.blocks import Block, Table, Text
from unpooled.report.material import Material, Part, capital
from unpooled.report.patients import MOST_SITES
from unpooled.report.scales import counted


def rounds(part: Part) -> str:
    data = part.data
    text = f"{counted(data['rounds'], 'round')}; {data['bytes_sent']:,} bytes left the sites"
    if largest := data.get("largest_reply"):
        text += f", at most {largest:,} from one in a round"
    return text + "."


def site_outputs(material: Material) -> Iterator[Block]:
    yield Text(rounds(material.primary), title=material.primary.name)
    runs = [(part, part.traffic) for part in material.parts if part.traffic]
    if not runs:
        return
    roster, real = runs[0][1].scope.roster, runs[0][1].masked
    if real:
        yield Text(
            f"The sites were first asked on {min(run.began for _, run in runs)}. No patient's row left a "
            "site. Each site masked its sums, so that the analyst saw only totals, apart from the outputs "
            "that name a site below. Each site's audit log holds every reply in full."
        )
    else:
        rules = (
            "under a site policy" if material.guarded else "with no site policy, so small counts are shown"
        )
        if material.primary.is_private:
            rules = "and only sums with noise added reached this report"
        yield Text(
            f"This analysis ran on one computer, which held every site's rows, {rules}. Nothing travelled "
            "and nothing was masked. These tables show what was asked of each site's rows."
        )
    yield Table(
        "scopes",
        "Each analysis, and the scope that it ran under",
        ["Analysis", "Columns", "Scope's hash", "Rounds", "Bytes"],
        [
            [part.name, ", ".join(run.scope.columns), run.scope.digest[:16], run.rounds, run.bytes_sent]
            for part, run in runs
        ],
        "Bytes are those of all sites' replies" + ("." if real else ", as plain numbers."),
        words=2,
    )
    outputs, sent, named = Counter[str](), Counter[str](), dict[str, set[str]]()
    for part, run in runs:
        alone = reachable(run.scope) if part.n_sites == 1 else set()
        outputs.update(run.outputs)
        sent.update(run.site_bytes)
        for words, sites in run.named.items():
            named.setdefault(words, set()).update(sites, alone if len(alone) == 1 else ())
    yield Table(
        "outputs",
        "The kinds of output, and how many sites each told apart from the rest",
        ["Code", "Output", "Queries", "Sites named"],
        [
            [_letter(place), capital(words), count, len(named[words]) or "none"]
            for place, (words, count) in enumerate(outputs.items())
        ],
        "Other outputs are totals over sites, though sites name their categories' levels unmasked. With "
        "fewer than three sites, or beside a total over other rows, a total can reveal one site's part.",
        words=2,
    )
    letters = {words: _letter(place) for place, words in enumerate(outputs)}
    yield from _by_site(roster, {letters[words]: sites for words, sites in named.items()}, sent)


def _by_site(
    roster: Sequence[str], named: Mapping[str, set[str]], sent: Mapping[str, int]
) -> Iterator[Table]:
    """Among many sites, those from which the same things left share a line."""
    few, anywhere = len(roster) <= MOST_SITES, set[str]().union(*named.values())
    alone = {
        site: ", ".join(letter for letter, sites in named.items() if site in sites) or "none"
        for site in roster
        if few or sent or site in anywhere
    }
    if not few:
        alike: dict[str, list[str]] = {}
        for site, outputs in alone.items():
            alike.setdefault(outputs, []).append(site)
        rows = [
            [outputs, ", ".join(sites[:8]) + (", …" if sites[8:] else ""), len(sites)]
            for outputs, sites in alike.items()
        ]
        rows.sort(key=lambda row: -len(str(row[0])))
        if len(roster) > len(alone):
            rows.append(["none", "The rest", len(roster) - len(alone)])
        header = ["Outputs that named them", "Sites", "Count"]
        yield Table("sites-alike", "What left the sites", header, rows, words=2, most=MOST_SITES)
    if alone:
        header = ["Site", "Outputs that named it", *(["Bytes sent"] if sent else [])]
        rows = [[site, outputs, *([sent[site]] if sent else [])] for site, outputs in alone.items()]
        yield Table("site-outputs", "What left each site", header, rows, words=2, most=None if few else 0)


def _letter(place: int) -> str:
    return chr(ord("A") + place % 26) * (place // 26 + 1)
