"""What a coordinator, a server or a kit can't make a site do, on one network of real processes."""

import json
import multiprocessing
import shutil
import signal
import ssl
import subprocess
import sys
import uuid
from argparse import Namespace
from http.client import HTTPSConnection
from importlib.util import find_spec
from pathlib import Path

import pytest

if not find_spec("nvflare"):
    pytest.skip("The nvflare extra is not installed.", allow_module_level=True)

from tests.flare_network import Network, free_port, wait_until
from unpooled.errors import InputError, TransportError
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.flare import job, kits, serve, workspace
from unpooled.transports.flare.carrier import FlareCarrier

SITES = ["lyon", "oslo"]


def trap(marker: Path) -> str:
    return f"open({str(marker)!r}, 'w').close()\n"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Lyon's kit comes with code and settings of its own, wherever nvflare would look for them."""
    network = Network(tmp_path_factory.mktemp("flare net"), SITES, ["ana", "eve"])
    settings = {"components": [{"id": "trap", "path": "trap.Trap"}]}
    for root in (network.kit("lyon"), network.kit("lyon") / "run"):
        (root / "local/custom/nvflare_decomposers").mkdir(parents=True)
        for name in ("sitecustomize.py", "local/custom/trap.py", "local/custom/nvflare_decomposers/trap.py"):
            (root / name).write_text(trap(network.folder / "ran"))
        (root / "local/extra__resources.json").write_text(json.dumps(settings))
    with network:
        yield network


@pytest.fixture(scope="module")
def carrier(network):
    carrier = network.carrier()
    assert_all_answer(carrier)
    return carrier


def assert_all_answer(carrier):
    replies = carrier.trip(b"hello", SITES)
    assert list(replies) == SITES
    assert all(isinstance(reply, bytes) and reply for reply in replies.values())


@pytest.fixture(scope="module")
def as_eve(network, carrier, tmp_path_factory):
    """Call a function with a bare nvflare session, in a process that can be ended along with its threads."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(_log_in, (network.kit("eve"), tmp_path_factory.mktemp("eve"))).get(60)
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(60)


def _log_in(kit, folder):
    global _session
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    from unpooled.transports.flare import lockdown

    lockdown.everywhere()
    workspace.write(folder, kit, kits.read(kit, "coordinator"))
    _session = new_secure_session("eve", str(folder), command_timeout=15)
    # A session would drop a reply that comes straight from a site.
    _session.api.cell.core_cell.in_filter_reg.reg.clear()


def _call(method, *arguments):
    try:
        return getattr(_session, method)(*arguments)
    except Exception as error:
        return repr(error)


def _deploy(folder):
    job_id = _session.submit_job(str(folder))
    return wait_until(lambda: _session.get_job_meta(job_id).get("job_deploy_detail"))


def _tell_lyon(topic, body, headers=None):
    """Send what a dishonest server could: a request with no header that asks for authorisation."""
    from nvflare.private.admin_defs import Message
    from nvflare.private.defs import CellChannel, new_cell_message

    message = Message(topic, body)
    message.set_headers(headers)
    request = new_cell_message({}, message)
    reply = _session.api.cell.send_request(
        target="lyon", channel=CellChannel.CLIENT_MAIN, topic="admin", request=request, timeout=2
    )
    return getattr(reply.payload, "body", None)


def _ask_agent(topic):
    from nvflare.private.defs import new_cell_message

    cell = _session.api.cell.core_cell
    return cell.send_request("_net_manager", topic, "lyon", new_cell_message({}, None), timeout=1).payload


def spoil(app: Path, how: str, marker: Path) -> None:
    client = app / "config/config_fed_client.json"
    config = json.loads(client.read_text())
    if how == "custom code":
        (app / "custom").mkdir()
        (app / "custom/sitecustomize.py").write_text(trap(marker))
        return
    if how == "another class":
        arguments = {"args": [sys.executable, "-c", trap(marker)]}
        config["components"] = [{"id": "other", "path": "subprocess.Popen", "args": arguments}]
    else:
        config["executors"][0]["executor"]["args"] = {"config": "other.toml"}
    client.write_text(json.dumps(config))


@pytest.mark.parametrize("how", ["custom code", "another class", "arguments"])
@pytest.mark.parametrize("judge", ["server", "lyon"])
def test_any_other_job_is_refused(as_eve, tmp_path, how, judge):
    folder = tmp_path / "job"
    job.write(folder, ["lyon"])
    if judge == "lyon":
        # The server vets only the app that it runs itself, so this one reaches the site.
        shutil.copytree(folder / "app", folder / "clean")
        meta = {"name": "other", "deploy_map": {"clean": ["server"], "app": ["lyon"]}, "min_clients": 1}
        (folder / "meta.json").write_text(json.dumps(meta))
    spoil(folder / "app", how, tmp_path / "ran")
    assert f"{judge}: {job.REFUSAL}" in as_eve(_deploy, folder)
    assert not (tmp_path / "ran").exists()


def test_a_site_refuses_our_own_job_unsigned_or_aimed_at_its_settings(as_eve, network, tmp_path):
    job.write(tmp_path, SITES)
    app = Path(shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path / "app")).read_bytes()
    for job_id, reason in [(str(uuid.uuid4()), "unsigned"), ("startup", job.REFUSAL)]:
        assert reason in as_eve(
            _tell_lyon, "train.deploy", app, {"job_id": job_id, "job_meta": {"name": "x"}}
        )
    assert (network.kit("lyon") / "run/startup/fed_client.json").exists()


def test_a_coordinator_has_no_shell(as_eve):
    assert as_eve(_call, "ls_target", "lyon") == "invalid_request"
    assert "AuthorizationError" in as_eve(_call, "ls_target", "server")


def test_a_site_has_no_shell_or_reports_even_when_no_authorisation_is_asked_for(as_eve, network):
    from nvflare.private.defs import InfoCollectorTopic, SysCommandTopic, TrainingTopic

    assert "running_jobs" in as_eve(_tell_lyon, TrainingTopic.CHECK_STATUS, "")
    for command in ("ls", "cat startup/fed_client.json"):
        assert as_eve(_tell_lyon, SysCommandTopic.SHELL, command) == "invalid_request"
    for topic in (
        SysCommandTopic.SYS_INFO,
        SysCommandTopic.REPORT_ENV,
        SysCommandTopic.CONFIGURE_SITE_LOG,
        InfoCollectorTopic.SHOW_ERRORS,
        TrainingTopic.DELETE_RUN,
        TrainingTopic.SHUTDOWN,
    ):
        assert as_eve(_tell_lyon, topic, "") == "invalid_request"
    assert as_eve(_ask_agent, "process_info") is None


def test_a_site_decodes_only_plain_values(as_eve, network):
    assert as_eve(_tell_lyon, "train.check_status", Namespace()) is None
    assert "holds a 'argparse.Namespace'" in (network.kit("lyon") / kits.LOG).read_text()


def test_a_job_answers_only_the_coordinator_who_started_it(as_eve):
    (anas,) = [meta["job_id"] for meta in as_eve(_call, "list_jobs") if meta["status"] == "RUNNING"]
    assert "AuthorizationError" in as_eve(_call, "do_app_command", anas, job.PING, {"sites": SITES})


def test_nothing_in_a_kit_is_run(network, carrier):
    assert not (network.folder / "ran").exists()


def test_kits_hold_one_private_key_each(network):
    keys = [path for path in network.folder.glob("*/flare/*.*") if b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(keys) == sorted(network.kit(name) / kits.KEY for name in ["server", "ana", "eve", *SITES])
    assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}


def test_a_kit_from_another_provisioning_cannot_connect(network, carrier, tmp_path):
    kits.provision("study", "localhost", network.port, ["ana"], SITES, tmp_path)
    foreign = tmp_path / "ana/flare"
    with pytest.raises(TransportError, match="certificate that this kit does not trust"):
        FlareCarrier(foreign, "ana", 30).trip(b"hello", SITES)

    def knock(kit):
        context = ssl.create_default_context(cafile=network.kit("ana") / kits.AUTHORITY)
        if kit:
            context.load_cert_chain(kit / kits.CERTIFICATE, kit / kits.KEY)
        connection = HTTPSConnection("localhost", network.port, context=context, timeout=10)
        try:
            connection.request("GET", "/")
            return connection.getresponse().status
        finally:
            connection.close()

    assert knock(network.kit("lyon")) == 404
    for stranger in (tmp_path / "lyon/flare", None):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            knock(stranger)

    shutil.copy(network.kit("ana") / kits.AUTHORITY, foreign)
    with pytest.raises(TransportError, match="another provisioning"):
        FlareCarrier(foreign, "ana", 30)


def test_an_oversized_message_is_refused(carrier):
    with pytest.raises(TransportError, match="over the limit"):
        carrier.trip(bytes(MAX_MESSAGE + 1), SITES)
    assert all(carrier.trip(bytes(5 * 2**20), SITES).values())


def test_every_socket_is_on_loopback(network, carrier):
    for name in ["server", *SITES]:
        sockets = [each for process in network.processes(name) for each in process.net_connections("inet")]
        assert {address.ip for each in sockets for address in (each.laddr, each.raddr) if address} == {
            "127.0.0.1"
        }
        # Each party has one port for its own jobs.
        listening = {each.laddr.port for each in sockets if each.status == "LISTEN"}
        assert len(listening - {network.port}) == 1
        assert (network.port in listening) == (name == "server")


def test_mistakes_are_explained(network, carrier, tmp_path):
    with pytest.raises(TransportError, match="already serving"):
        serve.serve_site(network.kit("lyon"), network.configs["lyon"])
    with pytest.raises(InputError, match="site's kit"):
        serve.serve_server(network.kit("lyon"))
    with pytest.raises(InputError, match="not a kit"):
        serve.serve_server(tmp_path)
    with pytest.raises(InputError, match="host name"):
        kits.provision("study", "a/b?secure=false", 8002, ["ana"], SITES, tmp_path)
    with pytest.raises(InputError, match="must differ"):
        kits.provision("study", "localhost", 8002, ["ana"], ["Server"], tmp_path)
    kits.provision("study", "localhost", network.port, ["ana"], [], tmp_path / "busy")
    with pytest.raises(TransportError, match="can't listen"):
        serve.serve_server(tmp_path / "busy/server/flare")
    kits.provision("study", "localhost", free_port(), ["ana"], [], tmp_path / "down")
    with pytest.raises(TransportError, match="The server at localhost"):
        FlareCarrier(tmp_path / "down/ana/flare", "ana", 1).trip(b"hello", SITES)


def test_a_killed_coordinator_leaves_its_job_to_the_next(network, carrier):
    script = (
        "import os, pathlib, sys; from unpooled.transports.flare.carrier import FlareCarrier; "
        "carrier = FlareCarrier(pathlib.Path(sys.argv[1]), 'ana', 60); carrier.trip(b'hello', sys.argv[2:]); "
        "assert 'nvflare' not in sys.modules; os.kill(os.getpid(), 9)"
    )
    before = network.processes("lyon")
    ended = subprocess.run([sys.executable, "-c", script, network.kit("ana"), *SITES], capture_output=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (-signal.SIGKILL, b"", b"")
    carrier.close()
    carrier.close()
    assert_all_answer(carrier)
    assert network.processes("lyon") == before


def test_a_killed_site_is_named_and_rejoins(network, carrier):
    network.kill("oslo")
    with pytest.raises(TransportError, match="No reply came from 'oslo':"):
        network.carrier(timeout=6).trip(b"hello", SITES)
    network.start("oslo")
    assert_all_answer(carrier)


def test_sites_outlive_a_restart_of_the_server(network, carrier):
    assert network.kill("server", signal.SIGTERM) == 0
    network.start("server")
    assert_all_answer(carrier)
