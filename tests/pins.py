"""Each call's `to_dict()`, with and without a policy, so that no result changes by accident.

    python -m tests.pins

pins them anew, and prints what changed. A commit that does so says why.
"""

import json
import lzma
import math
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np

import unpooled as up
from tests.catalogue import CALLS, rows

PINS = Path(__file__).parent / "stored" / "pins.json.xz"
POLICIES = {"no policy": None, "policy": up.Policy()}
# These depend on how answers are laid out, and are no part of a finding.
_SIZES = ("bytes_sent", "largest_reply")


def outcome_of(call, sites):
    """Privacy's noise is seeded."""
    with patch("unpooled.privacy.noise.urandom", np.random.default_rng(0).bytes):
        try:
            return json.loads(json.dumps(call(sites).to_dict()))
        except up.UnpooledError as error:
            return {"error": f"{type(error).__name__}: {error}"}


def found(name, policy):
    return outcome_of(CALLS[name], up.Federation.from_frame(rows(), "site", policy=POLICIES[policy]))


def pinned():
    return json.loads(lzma.decompress(PINS.read_bytes()))


def differences(old, new, path=""):
    """Where a result departs from its pin. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key not in _SIZES):
            yield from differences(old[key], new.get(key, "absent"), f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}/{place}")
    elif isinstance(old, float) and isinstance(new, int | float):
        if not math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9):
            yield f"{path}: {old} is now {new}"
    elif old != new:
        yield f"{path}: {str(old)[:150]} is now {str(new)[:150]}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = {name: {policy: found(name, policy) for policy in POLICIES} for name in CALLS}
    sys.stdout.writelines(f"{line}\n" for line in differences(pinned() if PINS.exists() else {}, results))
    PINS.write_bytes(lzma.compress(json.dumps(results).encode()))
