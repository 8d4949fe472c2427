"""Every feature beside the fastest libraries on the pooled rows. It exits with 1 if answers differ.

    pip install -e . -r benchmarks/requirements.txt    # in an environment of its own
    python benchmarks/speed.py [PART OF A CASE'S NAME]

Ours in Python include building the federation from a pandas frame, and standard errors. Peers get a ready
matrix, but glum gets categories as such, and lifelines and the formula API get a frame. scikit-learn and glum
compute no errors. A command is a whole process that reads a CSV file, and so is its peer, with pandas'
pyarrow engine. Times to an event are whole days. Each time is the best within a budget, so a quick contender
gets more runs than a slow one. races/peers.py has each peer's settings.
"""

import argparse
import compileall
import os
import platform
import sys
import tempfile
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import psutil
from races.cases import TABLES
from races.clock import gap, race
from races.inputs import Scratch

import unpooled

LIBRARIES = ("numpy", "pandas", "polars", "scikit-learn", "glum", "statsmodels", "lifelines", "DoubleML")
COLUMNS = ("Work", "Beside", "Reach", "Ours, s", "Peers, s", "Ratio", "Rounds", "Answers")


def hardware():
    facts = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    models = [line.partition(": ")[2] for line in facts if line.startswith("model name")]
    pinned = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("_NUM_THREADS")]
    return (
        f"{os.cpu_count()} cores of {(models or [platform.machine()])[0]}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, load {psutil.getloadavg()[0]:.1f} at the start. "
        + ", ".join(
            [f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in LIBRARIES), *pinned]
        )
    )


def judged(text, value, most):
    return text if most is None else f"{text}: {'met' if value <= most else '**missed**'}"


def cells(case, ours, *others):
    """A case's figures, and whether all of the answers agree."""
    answer, ratio, widest = (
        ours.answer,
        "",
        max((gap(ours.answer, each.answer) for each in others), default=0),
    )
    if others:
        share = ours.seconds / min(each.seconds for each in others)
        ratio = judged(
            f"{1 / share:.2f}x faster" if share < 1 else f"{share:.2f}x the time", share, case.most
        )
    if case.peak:
        ratio += "; " + judged(f"{answer.peak / 1e9:.2f} GB", answer.peak, case.peak)
    encode_terms = all(gap(answer, each.answer) <= case.tolerance for each in others)
    verdict = f"{'within' if encode_terms else '**differ** by'} {widest:.1g}" + " SE" * (
        answer.errors is not None
    )
    return encode_terms, {
        "Ours, s": f"{ours.seconds:.3g}",
        "Peers, s": "; ".join(f"{each.name} {each.seconds:.3g}" for each in others),
        "Ratio": ratio,
        "Rounds": "" if answer.rounds is None else judged(str(answer.rounds), answer.rounds, case.rounds),
        "Answers": verdict if others and len(answer.values) else "",
    }


def run(case, scratch, options):
    try:
        with case.prepare(scratch) as contenders:
            budget = options.budget * (3 if case.most else 1)
            return cells(case, *race(contenders[: 1 if options.alone else None], budget))
    except Exception as error:
        return False, {"Answers": f"**failed**: {type(error).__name__}: {' '.join(str(error).split())}"}


def prepare_processes():
    """They import the same unpooled as this one, and all start from bytecode, as they do once installed."""
    package = Path(unpooled.__file__).parent
    compileall.compile_dir(package, quiet=1)
    os.environ["PYTHONPATH"] = str(package.parent)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[""], help="part of a case's name, or of a table's")
    parser.add_argument("--scratch", type=Path, help="keep the inputs in this folder, for the next run")
    parser.add_argument("--scale", type=float, default=1.0, help="use this share of the large inputs' rows")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for repeats; targets get thrice")
    parser.add_argument("--alone", action="store_true", help="time no peer")
    options, start, sound = parser.parse_args(), time.perf_counter(), []
    warnings.simplefilter("ignore")
    prepare_processes()
    print(
        hardware() + f". **Large inputs have {options.scale:g} of their rows**" * (options.scale != 1) + "."
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Scratch(Path(options.scratch or folder).resolve(), options.scale)
        scratch.folder.mkdir(parents=True, exist_ok=True)
        for title, cases in TABLES.items():
            chosen = [
                case
                for case in cases
                if any(p.lower() in f"{title}: {case.name}".lower() for p in options.parts)
            ]
            columns = [name for name in COLUMNS if title == "Targets" or name not in ("Beside", "Reach")]
            if chosen:
                print(f"\n## {title}\n\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
            for case in chosen:
                encode_terms, row = run(case, scratch, options)
                row |= {"Work": case.name, "Beside": case.beside, "Reach": case.reach}
                print("|", " | ".join(row.get(name, "") for name in columns), "|", flush=True)
                sound.append(encode_terms)
    if not sound:
        parser.error("No case has that in its name.")
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")
    return int(not all(sound))


if __name__ == "__main__":
    sys.exit(main())
