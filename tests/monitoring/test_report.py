import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

from kuberl.runs.folder import RunFolder
from tests.support import vision
from tests.support.journals import MARKUP, write_evaluated, write_run

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def report(project, **contents):
    write_run(project, RunFolder(project.run), **contents)
    with opened(project, "run") as page:
        yield page


@contextlib.contextmanager
def opened(project, *runs):
    """The page in Chromium. It must fetch nothing, and raise no error."""
    project.kuberl("report", *runs, "--to=page.html")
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


def test_ten_runs_of_5000_steps_are_overlaid_with_the_same_row_side_by_side(project):
    names = [f"sweep/rate-{number}" for number in range(10)]
    for number, name in enumerate(names):
        rewards = {
            step: [[float(row * 500 < number * step // 10)] * 2 for row in range(10)] for step in (0, 2500, 5000)
        }
        rate = f"training.learningRate={number + 1}e-6"
        write_evaluated(project, RunFolder(project.folder / name), rewards, rate, steps=5000)
    with opened(project, *names) as page:
        titles = page.locator("figcaption b").all_inner_texts()
        assert {"Evaluation: held", "Training reward", "Turns", "Tool calls", "Tool errors"} <= set(titles)
        lines = page.locator("figure").nth(1).locator("polyline")
        assert len({line.get_attribute("stroke") for line in lines.all()}) == 10
        assert page.locator("#settings tr").count() == 2 and "+0.900 (+0.674 to +1.126)" in page.inner_text("#results")
        assert "Problem 4" in page.inner_text("#prompt")
        assert page.locator("article mark").all_text_contents() == [f"rate-{n} says {MARKUP}" for n in range(10)]
        page.locator("#runs input").nth(3).uncheck()
        assert sum(line.is_visible() for line in lines.all()) == page.locator("article").count() == 9
        assert page.evaluate("document.body.scrollWidth <= innerWidth") and page.title() == "10 runs · KubeRL"
    assert (project.folder / "page.html").stat().st_size < 500_000


def test_runs_without_an_evaluation_show_the_same_training_row(project):
    for name in "ab":
        write_run(project, RunFolder(project.folder / name))
    with opened(project, "a", "b") as page:
        assert page.locator("article .run").all_inner_texts() == ["a, step 2"] * 2 + ["b, step 2"] * 2
