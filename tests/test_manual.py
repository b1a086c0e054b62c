"""The manual's links lead somewhere, and it names every option, setting and metric."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from app.api.metrics import ServerStats
from app.flags import flag_of
from app.settings import ServerSettings, TrainSettings
from model.engine.config import EngineConfig
from model.sampling_params import SamplingParams
from model.scoring_params import EmbedParams, ScoreParams

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(settings):
    return [flag_of(field.name) for field in fields(settings) if field.name != "files"]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", SamplingParams.model_fields),
        ("scoring.md", [*ScoreParams.model_fields, *EmbedParams.model_fields]),
        ("operations.md", [*flags_of(ServerSettings), *map(flag_of, EngineConfig.model_fields)]),
        ("operations.md", [metric.name for metric in ServerStats(1, 1).totals(0)]),
        ("training.md", flags_of(TrainSettings)),
    ],
)
def test_the_page_names_all_that_the_product_has(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if name not in text] == []
