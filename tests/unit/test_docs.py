"""The reference pages say what the code does."""

import re

import pytest
from pydantic import BaseModel

from numapin.config.affinity import RULE_ANNOTATIONS
from numapin.config.annotations import read_annotations
from numapin.config.file import WrittenConfig, read_config
from numapin.config.keys import Config
from numapin.config.options import READERS
from numapin.config.peer_annotations import PEER_READERS, WITHOUT_EQUIVALENT
from numapin.documents import parse_documents
from tests.support.manual import section
from tests.support.shared import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md")), CHECKOUT / "e2e/README.md"]


def table(page, heading):
    """The second column by the first."""
    return dict(re.findall(r"^\| `([^`]+)` \| ([^|]*) \|", section(page, heading), re.MULTILINE))


def keys_of(model):
    for name, field in model.model_fields.items():
        key = field.alias or name
        if isinstance(field.default, BaseModel):
            yield from (f"{key}.{inner}" for inner in keys_of(type(field.default)))
        else:
            yield key


def test_every_configuration_key_is_listed():
    assert list(table("configuration.md", "Keys")) == list(keys_of(WrittenConfig))


@pytest.mark.parametrize(("key", "default"), table("configuration.md", "Keys").items())
def test_the_stated_default_is_the_default(key, default):
    (value,) = parse_documents(f"v: {'' if default == 'unset' else default.strip('`')}".encode(), key)
    value = value["v"]
    if value is None:
        assert Config().model_dump(by_alias=True)[key] is None
    for step in reversed(key.split(".")):
        value = {step: value}
    assert read_config(value) == Config()


def test_every_annotation_is_listed():
    assert list(table("annotations.md", "Keys")) == [*READERS, *RULE_ANNOTATIONS.values()]
    assert list(table("annotations.md", "From nri-plugins")) == list(PEER_READERS)
    assert tuple(re.findall("`([^`]+)`", section("annotations.md", "Without an equivalent"))) == WITHOUT_EQUIVALENT


def test_every_stated_value_of_an_annotation_is_accepted():
    stated = [
        (key, value) for key, values in table("annotations.md", "Keys").items() for value in values.split("`")[1::2]
    ]
    assert len(stated) > 30
    assert [each for each in stated if read_annotations({f"numapin.dev/{each[0]}": each[1]}).complaints] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_leads_to_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in CHECKOUT.glob("docs/**/*.md") if f"({page.relative_to(CHECKOUT)}" not in readme] == []
