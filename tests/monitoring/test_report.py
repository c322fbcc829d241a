import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

from kuberl.runs.folder import RunFolder
from tests.support import vision
from tests.support.journals import MARKUP, write_run

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def report(project, **contents):
    """The page in Chromium. It must fetch nothing, and raise no error."""
    write_run(project, RunFolder(project.run), **contents)
    project.kuberl("report", "run", "--to=page.html")
    assert shutil.which("chromium"), "install Chromium"
    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "chromium_sandbox": os.geteuid() != 0}
        page, requests, errors = playwright.chromium.launch(args=FLAGS, **options).new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address := (project.folder / "page.html").as_uri())
        yield page
        assert (requests, errors) == ([address], [])


def test_the_report_shows_a_groups_image_once(project):
    with report(project, image=vision.drawn(1, (800, 400))) as page:
        assert page.locator("#prompt img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [384, 192]
        assert page.locator("img").count() == 1


def test_the_report_shows_a_group_and_markup_stays_text(project):
    with report(project) as page:
        assert page.locator("figcaption b").all_inner_texts()[:2] == ["Reward", "Scores"]
        assert MARKUP[:30] in page.locator("figure").nth(1).locator("svg > text").last.text_content()
        assert page.locator("#shares").inner_text().split() == ["reward", "75.0%", "training", "25.0%"]
        assert "Why?" in page.locator("#prompt").inner_text()
        best, worst = page.locator("article").all()
        assert best.bounding_box()["y"] == worst.bounding_box()["y"]
        assert (best.locator("mark").text_content(), worst.locator("mark").text_content()) == (MARKUP, "step 2")
        page.select_option("#steps", "1")
        assert worst.locator("mark").text_content() == "step 1"

        assert page.locator("img").count() == 0 and page.title() == "test · KubeRL"
