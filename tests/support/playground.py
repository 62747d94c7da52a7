"""Uses the playground's page as a person would. Only the tab that is shown counts."""

import os
import subprocess
import sys

from playwright.sync_api import expect


def shown(page, selector):
    return page.locator(f".tab:not([hidden]) {selector}")


def field(page, label):
    return page.locator(".tab:not([hidden])").get_by_label(label, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fill(page, **values):
    for label, value in values.items():
        field(page, label.replace("_", " ")).fill(str(value))


def attach(page, label, file):
    """Chooses a file from disk, so that the browser gives it its type."""
    page.locator(".tab:not([hidden])").get_by_label(label).set_input_files(file)


def written(file, data):
    file.write_bytes(data)
    return file


def generate(page):
    """Returns the files that the page then offers to save."""
    button(page, "Generate").click()
    return finished(page)


def finished(page):
    expect(button(page, "Generate")).to_be_enabled()
    errors = page.get_by_role("alert").all_inner_texts()
    assert not errors, errors
    return saved(page)


def refusal(page):
    """Generates, and returns the error that the page shows."""
    button(page, "Generate").click()
    return page.get_by_role("alert").inner_text()


def saved(page):
    files = []
    for link in page.get_by_role("link", name="Save").all():
        with page.expect_download() as download:
            link.click()
        files.append(download.value.path().read_bytes())
    return files


def reload(page):
    page.reload()
    button(page, "Generate").wait_for()


def copied(page):
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def run_its_code(page, folder, **variables):
    """Runs what Copy gives, in a shell that has no region, and returns what it prints."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_REGION")} | variables
    command = [sys.executable, "-c", copied(page)]
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
