"""What follows from an analysis's declaration: its export, its command, its plan's keys and its
allow lists.
"""

import dataclasses
from pkgutil import resolve_name

import pytest

import unpooled as up
from tests.catalogue import CALLS, PRIVACY, rows
from unpooled.analyses import DECLARATIONS
from unpooled.analyses.calls import Call
from unpooled.cli import main
from unpooled.report.kinds import KINDS
from unpooled.transports.local import InProcess

EVERY = pytest.mark.parametrize("declaration", DECLARATIONS.values(), ids=list(DECLARATIONS))


@EVERY
def test_an_analysis_is_exported_and_can_be_drawn(declaration):
    assert declaration.name in up.__all__ and getattr(up, declaration.name) is declaration.function
    assert declaration.name in KINDS


def test_every_export_loads():
    assert all(getattr(up, name) is not None for name in up.__all__)


@EVERY
def test_each_option_reaches_its_plan(declaration):
    fields = {each.name for each in dataclasses.fields(resolve_name(declaration.plan))}
    assert declaration.parameters.keys() <= fields


@EVERY
def test_an_analysis_that_takes_privacy_lists_what_that_supports(declaration):
    private = [mode for mode in declaration.modes if mode.when({"privacy": PRIVACY})]
    assert bool(private) == ("privacy" in declaration.parameters)
    for mode in private:
        with pytest.raises(up.InputError, match="newer can't be made private"):
            mode.check({"privacy": PRIVACY, "newer": 1})


def test_an_allow_list_names_only_real_options():
    for mode in {id(mode): mode for each in DECLARATIONS.values() for mode in each.modes}.values():
        sharing = [each for each in DECLARATIONS.values() if any(mode is own for own in each.modes)]
        assert {*mode.allows, *mode.only} <= {name for each in sharing for name in each.parameters}


@pytest.mark.parametrize("name", [name for name, each in DECLARATIONS.items() if each.command])
def test_a_command_has_a_flag_for_each_option(name, capsys):
    assert main([name.replace("_", "-"), "--help"]) == 0
    shown = capsys.readouterr().out
    flags = (
        {"privacy": "epsilon"}.get(each, each).replace("_", "-") for each in DECLARATIONS[name].parameters
    )
    assert all(f"--{flag}" in shown for flag in flags)


def test_the_catalogue_calls_every_analysis():
    sites = up.Federation.from_frame(rows(), "site")
    first_words = {name.partition(",")[0]: call for name, call in reversed(CALLS.items())}
    assert {call(sites)._kind for call in first_words.values()} == DECLARATIONS.keys()


def test_a_scope_needs_no_site(monkeypatch):
    sites, call = (
        up.Federation.from_frame(rows(), "site"),
        Call("ate", {"outcome": "died", "treatment": "treated"}),
    )
    asked = call.on(sites)._run.traffic.scope
    monkeypatch.delattr(InProcess, "run")
    assert call.scope(sites) == asked


def test_a_journal_knows_a_call_by_its_public_names_alone():
    options = {"outcome": "died", "treatment": "treated", "estimand": "ate", "solver": up.FedAvg(rounds=5)}
    expected = '["ate", {"outcome": "died", "solver": {"rounds": 5}, "treatment": "treated"}]'
    assert Call("ate", options)._name == expected
