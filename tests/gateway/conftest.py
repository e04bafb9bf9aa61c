import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
KEY = "open-sesame"


@pytest.fixture
def service(gateway):
    return gateway("qwen3", "--api-key", KEY)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, its event loop makes asyncio.run fail."""
    api = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("no chromium on PATH")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_context()


@pytest.fixture
def page(browser):
    """A tab that notes each URL it asks for, and fails the test on a script error or a dialog."""
    page, faults = browser.new_page(), []
    page.urls = []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert not faults
