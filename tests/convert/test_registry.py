"""Sources that other packages register."""

from types import SimpleNamespace

import pytest

from ocl_data.convert import registry
from ocl_data.convert.source import Source
from ocl_data.errors import ConfigError
from tests.support.data import cli


def source(package, name, **attributes):
    return type("Plugin", (Source,), {"__module__": package, "name": name, **attributes})


@pytest.fixture
def install(monkeypatch):
    def register(*plugins):
        entries = [SimpleNamespace(name="p", value="p:P", load=lambda p=p: p) for p in plugins]
        monkeypatch.setattr(registry, "entry_points", lambda group: entries)
        registry._candidates.cache_clear()

    yield register
    registry._candidates.cache_clear()


def test_a_name_that_two_packages_register_is_refused_and_all_else_works(install):
    owls, bats = source("c", "Owls", aliases="night"), source("d", "bats", aliases=("night",))
    install(source("a", "birds"), source("b", "birds"), owls, owls, bats)
    assert "a:Plugin and b:Plugin" in cli("convert", "birds", ok=False).output
    with pytest.raises(ConfigError, match="c:Plugin and d:Plugin"):
        registry.find("night")
    assert registry.find("owls+bats") == [owls, bats]
    assert "owls" in cli("convert", "--help").output
    assert "write" in cli("convert", "shapes", "--no-download", "--dry-run").output


def test_a_plugin_cannot_replace_a_shipped_source(install, caplog):
    [shapes] = registry.find("shapes")
    install(source("a", "shapes"), source("b", "birds", aliases=("shapes",)), "no class")
    assert registry.find("shapes") == [shapes]
    for warning in ("of a:Plugin is taken", "of b:Plugin is taken", "not a subclass of Source"):
        assert warning in caplog.text
