"""Seconds a small round takes with real site processes, with masks, signatures, logs and the journal.

python benchmarks/rounds.py            NVFlare with 3 and 10 sites, and the folder, on loopback
python benchmarks/rounds.py delayed    as root on Linux: a network namespace for each party, 50 ms apart
"""

import asyncio
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

import unpooled as up
from unpooled.study.rehearsal import Rehearsal

PREFIX, SERVER, ONE_WAY = "unpooled-", "10.77.0.1", 0.025


def measure(label, kind, transport, sites, **options):
    study = up.simulation.design_b("good", seed=0, n=500 * sites)
    rows = {f"site{place}": study.rows[place::sites].drop("site") for place in range(sites)}
    formula, marks, rounds = "treated ~ " + " + ".join(study.covariates), [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        kind(Path(folder), rows, transport, **options) as rehearsal,
        up.connect(rehearsal.federation, fresh=True) as federation,
        up.progress(lambda _: marks.append(time.perf_counter())),
    ):
        for _ in range(21):
            marks.clear()
            up.glm(federation, formula, "binomial")
            rounds.append(np.diff([*marks, time.perf_counter()]))
        start = time.perf_counter()
        up.ate(federation, "y", "treated", study.covariates)
        effect = time.perf_counter() - start
    median, slow = np.quantile(np.concatenate(rounds[1:]), [0.5, 0.95])
    print(
        f"| {label} | {sites} | {median:.3f} | {slow:.3f} | {effect:.2f} | {rounds[0][0]:.1f} |", flush=True
    )


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Apart(Rehearsal):
    """The server stays beside the analyst. Each site has a namespace, with a link to the server alone.

    Not every kernel has netem, so a relay at the site's end of the link holds bytes back.
    """

    def __enter__(self):
        port = tomllib.loads((self.federation.parent / "network.toml").read_text())["server"].split(":")[1]
        relay = [sys.executable, __file__, "relay", port]
        self.relays = [
            subprocess.Popen(["ip", "netns", "exec", PREFIX + name, *relay, f"10.77.{place + 1}.1"])
            for place, name in enumerate(self.folders)
        ]
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        for relay in self.relays:
            relay.kill()

    def command(self, name):
        return ["ip", "netns", "exec", PREFIX + name] * (name != "server") + super().command(name)


async def relay(port, hub):
    async def copy(reader, writer):
        later = asyncio.get_running_loop().call_later
        with suppress(OSError):
            while chunk := await reader.read(1 << 20):
                later(ONE_WAY, writer.write, chunk)
        later(ONE_WAY, writer.close)

    async def link(reader, writer):
        with suppress(OSError), closing(writer):
            far_reader, far_writer = await asyncio.open_connection(hub, port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_server(link, SERVER, port)).serve_forever()


@contextmanager
def namespace(name):
    ip("netns", "add", PREFIX + name)
    try:
        ip("-n", PREFIX + name, "link", "set", "lo", "up")
        yield PREFIX + name
    finally:
        ip("netns", "delete", PREFIX + name)


def delayed():
    with ExitStack() as stack:
        hub = stack.enter_context(namespace("hub"))
        ip("-n", hub, "address", "add", f"{SERVER}/32", "dev", "lo")
        for place in range(3):
            site, link = stack.enter_context(namespace(f"site{place}")), f"link{place}"
            ip("-n", hub, "link", "add", link, "type", "veth", "peer", "name", link, "netns", site)
            for end, space in enumerate((hub, site), 1):
                ip("-n", space, "address", "add", f"10.77.{place + 1}.{end}/24", "dev", link)
                ip("-n", space, "link", "set", link, "up")
            ip("-n", site, "address", "add", f"{SERVER}/32", "dev", "lo")
        ip("netns", "exec", hub, sys.executable, __file__, "hub")


def main(mode="", *arguments):
    if mode == "relay":
        asyncio.run(relay(*arguments))
    if mode == "hub":
        measure("NVFlare, 50 ms there and back", Apart, "nvflare", 3, host=SERVER)
        return
    print("| Transport | Sites | Median round | 95th percentile | Whole default `ate` | First round |")
    print("|---" * 6 + "|", flush=True)
    if mode == "delayed":
        delayed()
        return
    for label, sites in (("NVFlare", 3), ("NVFlare", 10), ("Folder", 3)):
        measure(label, Rehearsal, label.lower(), sites)


if __name__ == "__main__":
    main(*sys.argv[1:])
