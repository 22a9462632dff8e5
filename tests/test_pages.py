"""Both pages in a real browser."""

import shutil

import httpx
import pytest
from helpers import graded_folder, rows_of, synthetic_root
from playwright.sync_api import expect, sync_playwright
from web_helpers import QUICK_MODEL, serving, wait_for

from coral_lightning import load, run_command

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(params=[(1280, 800), (390, 780)], ids=["laptop", "phone"])
def page(request):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page, problems = browser.new_page(viewport=dict(zip(["width", "height"], request.param, strict=True))), []
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1", "data:", "blob:")) or problems.append(sent.url),
        )
        yield page
        assert not problems and page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


def test_labelling_by_keyboard_alone(page, tmp_path):
    root, table = graded_folder(tmp_path / "photos", [0, 1, 2], 50), tmp_path / "labels.csv"
    with serving("label", f"input={root}", f"ranks=[low,'{MARKUP}',high]", f"output={table}", *QUICK_MODEL) as server:
        page.goto(server.url)
        picture = page.locator("#stage > img")

        def press_and_move_on(key):
            name = picture.get_attribute("alt")
            page.keyboard.press(key)
            expect(page.locator(f"#stage > img[alt='{name}']")).to_have_count(0)
            return name

        first = press_and_move_on("2")
        assert [(row["path"], row["label"]) for row in rows_of(table)] == [(f"photos/{first}", MARKUP)]
        press_and_move_on("u")
        assert not rows_of(table) and picture.get_attribute("alt") == first
        page.keyboard.press("z")
        expect(page.locator("#lens img")).to_be_visible()
        page.keyboard.press("Escape")
        press_and_move_on("s")
        assert f"photos/{press_and_move_on('x')}" == rows_of(tmp_path / "labels.ungradable.csv")[0]["path"]

        def label_rightly():
            press_and_move_on(str(int(picture.get_attribute("alt")[0]) + 1))

        for _ in range(40):
            label_rightly()
        # The model learns at a low priority, so on a busy machine a robot would run out of images before it is ready.
        wait_for(lambda: httpx.get(f"{server.url}state").json()["has_suggestions"])
        while picture.count():
            label_rightly()
        expect(page.locator("#grades img").first).to_be_visible()

        page.keyboard.press("ArrowRight")
        expect(page.locator(".tile").nth(1)).to_be_focused()
        name, before = page.locator(".tile").nth(1).get_attribute("title"), len(rows_of(table))
        page.keyboard.press("3")
        expect(page.locator(".band").last.locator(f"[title='{name}']")).to_contain_text("yours")
        while "More" in page.locator("#accept").inner_text():
            page.keyboard.press("Enter")
            page.wait_for_timeout(300)
        assert len(rows_of(table)) == before + 1
        page.keyboard.press("Enter")
        wait_for(lambda: len(rows_of(table)) == before + 24)
        assert tuple(map(rows_of(table)[before].get, ["path", "labelled_as"])) == (
            f"photos/{name}",
            "corrected",
        )
    page.keyboard.press("1")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_serving_shows_grades_and_downloads_the_table(page, trained, tmp_path):
    run_command("calibrate", f"model={trained}", "at_least=2", "sensitivity=0.8", f"output={tmp_path / 'model.ckpt'}")
    image = next((synthetic_root(trained) / "7").iterdir())
    files = [
        {"name": name, "mimeType": "image/png", "buffer": content}
        for name, content in [(MARKUP, image.read_bytes()), ("=bad.png", b"?")]
    ]
    with serving("serve", f"model={tmp_path / 'model.ckpt'}") as server:
        page.on("filechooser", lambda chooser: chooser.set_files(files))
        page.goto(server.url)
        expect(page.get_by_role("status")).to_contain_text("No images yet")
        expect(page.locator("#choose")).to_be_enabled()
        page.locator("#choose").press("Enter")
        good, bad = page.locator("article").first, page.locator("article").last
        expect(good.locator(".grade")).to_have_text(str(load(trained).predict(image)["prediction"][0]))
        for text in (MARKUP, "90% interval", "2 or higher: yes", "Red raises the grade"):
            expect(good).to_contain_text(text)
        expect(bad).to_contain_text("Not graded")
        with page.expect_download() as download:
            page.get_by_text("Download the table").press("Enter")
        assert [row["path"] for row in rows_of(download.value.path())] == [MARKUP, "./=bad.png"]
