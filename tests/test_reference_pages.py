"""The generated pages, the glossary and the citation file agree with the package and with the other pages."""

import re
import tomllib

import pytest
import yaml
from generate_reference import API_NAMES, DOCS_DIRECTORY, SETTINGS_CLASSES, generate_pages
from helpers import ROOT

import lit_wm
from lit_wm.settings.constructors import MODULES


def test_generated_pages_are_current():
    for file_name, markdown in generate_pages().items():
        assert (DOCS_DIRECTORY / file_name).read_text(encoding="utf-8") == markdown, "Run `make docs`."


def test_generated_pages_cover_the_modules_and_the_imported_names():
    assert set(MODULES) <= {cls.__name__ for cls in SETTINGS_CLASSES}
    expected_names = {f"lit_wm.{name}" for name in lit_wm.__all__}
    for page in [ROOT / "README.md", *DOCS_DIRECTORY.glob("*.md")]:
        for module, names in re.findall(r"from (lit_wm\S*) import ([\w, ]+)", page.read_text(encoding="utf-8")):
            expected_names |= {f"{module}.{name.strip()}" for name in names.split(",")}
    assert expected_names <= {f"{module}.{name}" for module, names in API_NAMES.items() for name in names.split()}


@pytest.mark.parametrize("file_name", ["api.md", "glossary.md", "settings.md"])
def test_links_point_to_existing_headings(file_name):
    links = re.findall(r"\]\(([\w.-]*)#?([\w-]*)\)", (DOCS_DIRECTORY / file_name).read_text(encoding="utf-8"))
    assert links
    for page, anchor in links:
        headings = re.findall(r"(?m)^#+ (.*)", (DOCS_DIRECTORY / (page or file_name)).read_text(encoding="utf-8"))
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)], (
            page
        )


def test_citation_has_the_package_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == project["version"]
