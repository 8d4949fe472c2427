"""Time and peak memory on a Parquet file: python -m races.streaming ANALYSIS FILE TERMS"""

import json
import resource
import sys
import time

from unpooled import Federation, ate, glm


def main(analysis, path, terms):
    start, site = time.perf_counter(), Federation.from_files([path])
    if analysis == "GLM":
        result = glm(site, f"died ~ {terms}", "binomial")
        effect = result.to_dict()["terms"][1]
    else:
        result = ate(site, "y", "treated", terms)
        effect = result.to_dict()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([[effect["estimate"]], [effect["std_error"]], result.rounds, seconds, peak]))


if __name__ == "__main__":
    main(*sys.argv[1:])
