"""The reports' pages, in Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.trial.conftest import MLP
from torchtpu._trial import check

NAME = "<img src=x onerror=document.title=1></td><b>&amp;"
NAMED = MLP.replace("model = nn.Sequential", f"model = type({NAME!r}, (nn.Sequential,), {{}})")
BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver")


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", *offline):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def open_page(browser, path):
    """Gives its text, having checked that it loads nothing and fits a narrow window."""
    browser.set_window_size(700, 900)
    browser.get(path.as_uri())
    assert not browser.find_elements(By.CSS_SELECTOR, "img, b, script, link, [src], [href]")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return browser.find_element(By.TAG_NAME, "body").text


def test_both_pages_show_their_plots_and_keep_names_as_text(browser, trial, tmp_path):
    report = trial("pilot --steps 5", NAMED).report
    assert "GO. Every criterion is met." in open_page(browser, tmp_path / "report.html")
    curves = browser.find_elements(By.TAG_NAME, "polyline")
    assert sum(curve.rect["width"] > 200 for curve in curves) == 2 * 3  # loss and time, three runs

    (tmp_path / "check.html").write_text(check.page(report["check"] | {"script": NAME}))
    text = open_page(browser, tmp_path / "check.html")
    assert browser.title == f"Check of {NAME}"
    assert "It fits v6e-1" in text and f"{NAME}.0" in text
    _, *widths = (bar.rect["width"] for bar in browser.find_elements(By.CLASS_NAME, "bar"))
    widths = widths[: len(report["check"]["layers"])]
    assert widths == sorted(widths, reverse=True) and widths[0] > 100


def test_the_sizes_of_several_chips_are_plotted(browser, trial, tmp_path):
    outcome = trial("check --shapes-only --target v5e,v6e --price 2", NAMED)
    text = open_page(browser, tmp_path / "report.html")
    assert "On v5e the best value is" in text and f"{NAME}.0" in text
    points = browser.find_elements(By.TAG_NAME, "circle")
    assert len(points) == 2 * len(outcome.report["targets"]) == 2 * 16  # the rate, and the cost
    plot = browser.find_element(By.TAG_NAME, "svg").rect
    places = [point.rect["x"] for point in points[:8]]
    assert (
        places == sorted(set(places))
        and plot["x"] < places[0] < places[-1] < plot["x"] + plot["width"]
    )
