import pytest

from tests.gateway.conftest import KEY


@pytest.fixture
def tab(page):
    """A page whose stored settings do not reach the next test."""
    yield page
    page.evaluate("try { localStorage.clear() } catch {}")


@pytest.fixture
def playground(tab, service):
    tab.goto(service.url)
    tab.get_by_label("API key").fill(KEY)
    return tab
