import pytest

from tests.catalogue import CALLS
from tests.pins import POLICIES, differences, found, pinned

PINNED = pinned()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", CALLS)
def test_a_result_and_its_rounds_are_as_pinned(name, policy):
    assert [*differences(PINNED[name][policy], found(name, policy))] == []
