import pytest

from support.browser import Browser, chromium_program


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if (program := chromium_program()) is None:
        pytest.skip("Chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()
