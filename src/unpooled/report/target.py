"""The trial that a study emulates, and where a report meets each item of the TARGET statement.

The items are those of Cashin et al., JAMA 2025 (doi:10.1001/jama.2025.13350), in this project's words.
"""

from collections.abc import Iterator, Mapping

from unpooled.report.blocks import Block, Marked, Table, Text
from unpooled.report.material import Material, Part
from unpooled.report.methods import covariates, estimand
from unpooled.report.scales import effect_scale, joined

PROTOCOL = {
    "eligibility": ("Eligibility", "Who could have entered the trial."),
    "strategies": ("Treatment strategies", "What each arm receives, at what dose, and for how long."),
    "assignment": ("Assignment", "How the trial would assign patients, and who would know their arm."),
    "time_zero": ("Time zero", "When eligibility is met, treatment is assigned and follow-up starts."),
    "follow_up": ("End of follow-up", "When follow-up ends."),
    "outcomes": ("Outcomes", "How each outcome is defined and measured."),
    "contrast": ("Causal contrast", "Whether this is the effect of assignment, or of keeping to a strategy."),
}
STATEMENTS = {
    "question": ("Causal question", "The question, in a sentence."),
    "background": ("Background", "What is known, and what is not."),
    "rationale": ("Rationale", "Why a trial is emulated with these data."),
    "data_sources": ("Data sources", "Where, when and why each site's data were collected."),
    "interpretation": ("Interpretation", "What the findings mean."),
    "limitations": (
        "Limitations",
        "Where the data fall short of the trial, and how plausible the assumptions are.",
    ),
    "ethics": ("Ethics", "Who approved the study."),
    "registration": ("Registration", "Whether, where and when the plan's hash was registered."),
    "sharing": ("Sharing", "How others can get the data and the plan."),
    "funding": ("Funding", "Who paid, and what part they took."),
    "conflicts": ("Conflicts of interest", "Those of every author."),
}
_AUTHORS = "For the authors: "


def protocol(material: Material) -> Iterator[Block]:
    part = material.primary
    if not part.compares_arms:
        return
    data, where = part.data, part.options.get("where")
    adjusted = covariates(material, part, "propensity") or "no covariate"
    emulated = {
        "eligibility": f"Rows with {where}." if where else "Every row that the sites provided.",
        "strategies": _strategies(part),
        "assignment": "Randomised, as declared."
        if part.is_randomised
        else f"Taken as random, given {adjusted}.",
        "time_zero": "Set by each site in its export. No analysis can check it.",
        "follow_up": "Set by each site in its export.",
        "outcomes": "None was read.",
        "contrast": "None was estimated.",
    }
    if part.is_effect:
        emulated["outcomes"] = f"Given by {data['event' if part.is_time_to_event else 'outcome']}."
        emulated["contrast"] = f"{estimand(part).capitalize()}, by the arm as recorded."
    if part.is_time_to_event:
        emulated["follow_up"] = f"Given by {data['time']}."
    rows = [
        [
            Marked(name, "heading"),
            material.words.get(key) or Marked(_AUTHORS + prompt, "prompt"),
            emulated[key],
        ]
        for key, (name, prompt) in PROTOCOL.items()
    ]
    yield Table(
        "protocol",
        "The trial's protocol, and how the data follow it"
        if part.is_randomised
        else "The target trial, and its emulation",
        ["Component", "Protocol, in the authors' words", "In the data"],
        rows,
        words=3,
    )


def _strategies(part: Part) -> str:
    treatment, treated, control = (part.data.get(key) for key in ("treatment", "treated", "control"))
    if part.has_many_arms:
        return f"The arms of {treatment}: {joined(part.arms)}. Controls: {part.control}."
    arm = f"{treatment} = {treated}" if treated else treatment
    return f"Treated: {arm}. Controls: {f'{treatment} = {control}' if control else 'the rest'}."


def statements(material: Material) -> Iterator[Block]:
    for key, (name, _) in STATEMENTS.items():
        if key != "question" and key in material.words:
            yield Text(material.words[key], title=name)


def checklist(material: Material, places: Mapping[str, int]) -> Iterator[Block]:
    """`places` numbers the section that holds each of the report's tables and figures, and each section."""
    part = material.primary
    if not part.is_effect:
        return

    def found(*names: str, lacking: str = "", further: str = "") -> tuple[str, str]:
        """Where an item is met, and what is left for the authors: `further` if it is met, or `lacking`."""
        numbers = sorted({places[name] for name in names if name in places})
        if not numbers:
            return "", lacking
        return f"{'Sections' if numbers[1:] else 'Section'} {joined(map(str, numbers))}", further

    def given(key: str) -> tuple[str, str]:
        if key not in material.words:
            return "", f"{STATEMENTS[key][1]} (Key: {key})"
        return found("answer" if key == "question" else "methods")

    outcome = (part.data.get("outcome"), part.data["population"])
    scales = {
        effect_scale(each).ratio
        for each in material.parts
        if each.data and each.is_effect and (each.data.get("outcome"), each.data["population"]) == outcome
    }
    both = "Both a difference and a ratio: add an analysis with the other measure."
    unwritten = joined(name.lower() for key, (name, _) in PROTOCOL.items() if key not in material.words)
    screened = material.companion("screened")
    first_count = "the export" if screened and screened.data else "these counts"
    hidden = material.guarded and part.data["n_missing"] != 0
    follow_up = "Its length in each arm, and why it ended."
    items = {
        "Abstract": found("answer", further="The abstract itself."),
        **{STATEMENTS[key][0]: given(key) for key in ("background", "question", "rationale", "data_sources")},
        "The target trial": found("protocol", "checks", further=unwritten and f"In words: {unwritten}."),
        "Its emulation": found("protocol", "checks", further="How each variable was measured at each site."),
        "Selection of patients": found("flow", further=f"Records left out before {first_count}."),
        "Baseline data": found("baseline", lacking="A table of characteristics by arm."),
        "Follow-up": found("curves", lacking=follow_up, further="Why follow-up ended."),
        "Missing data": found("flow", "baseline", further="Counts by variable." if hidden else ""),
        "Outcomes by arm": found("effect", further="Crude counts, if wanted beside the adjusted figures."),
        "Effect estimates": found("effect", further="" if len(scales) > 1 or part.is_time_to_event else both),
        "Further analyses": found("sensitivity-section", lacking="Sensitivity analyses. None was run."),
        **{STATEMENTS[key][0]: given(key) for key in list(STATEMENTS)[4:]},
    }
    if part.is_randomised:
        yield Text(
            "TARGET is meant for observational studies. A randomised trial is reported under CONSORT.",
            "absent",
        )
    yield Table(
        "target",
        "The items of the TARGET statement",
        ["Item", "In this report", "Only the authors can supply"],
        [
            [Marked(f"{number}. {name}", "item"), Marked(where, "item"), Marked(needed, "prompt")]
            for number, (name, (where, needed)) in enumerate(items.items(), 1)
        ],
        "The items are paraphrased. Submit the checklist of Cashin et al., JAMA 2025, "
        "doi:10.1001/jama.2025.13350. A key is one under [protocol] in a plan file.",
        words=3,
    )
