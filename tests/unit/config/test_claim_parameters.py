import pytest

from numapin.config.claim_parameters import KEYS, read_parameters
from numapin.errors import InputError
from numapin.model.workloads import Constraints, CoreKind, Level
from tests.support.shared import CHECKOUT


def test_every_parameter():
    parameters = {
        "apiVersion": "v1",
        "wholeCores": "require",
        "singleNUMANode": " Require ",
        "singleCache": "prefer",
        "oneThreadPerCore": "true",
        "coreKind": "efficiency",
    }
    assert read_parameters([parameters]) == Constraints(
        Level.REQUIRE, Level.REQUIRE, Level.PREFER, True, CoreKind.EFFICIENCY
    )


def test_a_claim_overrides_its_class_but_drops_no_requirement():
    layers = [{"wholeCores": "require", "oneThreadPerCore": True}, {"wholeCores": "prefer", "oneThreadPerCore": False}]
    assert read_parameters(layers) == Constraints(whole_cores=Level.REQUIRE)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"wholecore": "require"}, 'unknown parameter "wholecore"; did you mean "wholeCores"'),
        ({"single-numa-node": "require"}, 'did you mean "singleNUMANode"'),
        ({"wholeCores": "required"}, 'wholeCores: "required" is not allowed; did you mean "require"'),
        ({"wholeCores": True}, "use one of: prefer, require"),
        ({"coreKind": ["performance"]}, "a list or mapping"),
        ({"oneThreadPerCore": None}, "use one of: true, false"),
        ({"\x1b[2J": 1}, r'"\\x1b\[2J"'),
        (["wholeCores"], "must be a mapping"),
    ],
)
def test_a_mistake_is_named(parameters, message):
    with pytest.raises(InputError, match=message):
        read_parameters([parameters])


def test_the_manual_lists_every_parameter():
    manual = (CHECKOUT / "docs/claims.md").read_text()
    assert [key for key in KEYS if f"| `{key}` |" not in manual] == []
