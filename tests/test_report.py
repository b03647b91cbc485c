"""The report, in a real browser."""

import contextlib
import os
import re
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
import test_operations
from test_output import load_model_store
from test_sweep_scheduling import changed, night

import tunefleet

HOSTILE = '</script><img src=x onerror="window.hacked=1"><b>|`@everyone [a](b)'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def open_report(browser):
    context, trouble = browser.new_context(offline=True), []

    def open_report():
        tunefleet.report("report.html")
        page = context.new_page()
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
        page.goto(Path("report.html").absolute().as_uri())
        return page

    yield open_report
    context.close()
    assert trouble == []


def column(page, table, title):
    index = page.locator(f"#{table} th").all_inner_texts().index(title)
    return page.locator(f"#{table} td:nth-child({index + 1})").all_inner_texts()


def test_a_large_report_sorts_filters_and_draws_one_page_at_a_time(open_report):
    night(300, configs=6)
    page = open_report()
    assert page.inner_text("#headline") == "Nothing needs attention."
    assert len(column(page, "winners", "Key")) == 12 and "1 to 12 of 300" in page.inner_text("#winners")
    for _ in range(2):
        page.click("#winners th >> text=Key")
    assert column(page, "winners", "Key")[:2] == ["N=4800", "N=4784"]
    page.click("#winners >> text=Next")
    page.click("#winners tbody tr")
    assert "N=4608" in page.inner_text("#toolchain") and page.locator("#progress .trace").count() > 10
    page.fill("#text", "n=16")
    page.wait_for_selector("#winners .pager", state="detached")
    assert column(page, "winners", "Key") == ["N=16"]
    page.fill("#text", "")
    page.wait_for_selector("#winners .pager")
    assert column(page, "edges", "Parameter") == ["x=5 (largest)"] and column(page, "failures", "Status") == ["wrong"]
    assert page.locator("#parameters .point").count() == page.locator("#hours .point").count() == 1


def test_attention_comes_first_and_names_stay_text(open_report, cli):
    changed()
    time.sleep(1)  # Nights are told apart by the second.
    changed(slowdown=1.3)
    with sqlite3.connect("store.db") as store:
        for table, field in (
            ("versions", "kernel"),
            ("heads", "kernel"),
            ("findings", "kernel"),
            ("targets", "device"),
        ):
            store.execute(f"UPDATE {table} SET {field} = ?", [HOSTILE])
        store.execute("UPDATE trials SET status = 'error', time_us = NULL, message = ? WHERE id = 2", [HOSTILE])
        store.execute("UPDATE trials SET config = replace(config, 'x', '<b>x</b>')")
    page = open_report()
    assert page.locator("h2").first.inner_text() == "Needs attention"
    assert column(page, "attention", "Kernel") == [HOSTILE] and "30% slower" in column(page, "attention", "Detail")[0]
    assert HOSTILE in column(page, "failures", "For example") and page.locator("#nights .point").count() == 2
    assert page.locator("#hours .legendtext").text_content() == HOSTILE
    assert page.locator("#parameters .ytick").text_content() == "<b>x</b>"
    assert page.evaluate("window.hacked") is None and not page.locator("body img, body b").count()

    summary = cli("report").out
    assert summary.index("regression") < summary.index("### Winners")
    assert "`` " + HOSTILE.replace("|", "\\|") + " ``" in summary
    assert "the store itself" in cli("report -o store.db", code=2).err
    assert "nothing to report" in cli("report --tag other", code=1).err


def test_whole_operations_are_listed_under_each_of_their_kernels(open_report):
    test_operations.night()
    night(1, configs=2)
    page = open_report()
    assert column(page, "operations", "Time") == ["120 µs"] and column(page, "operations", "Baseline") == ["240 µs"]
    page.select_option("#kernel", "simulated:kernel")
    page.wait_for_selector("#operations table", state="detached")
    page.select_option("#kernel", "layers:second")
    page.wait_for_selector("#operations table")


def test_a_models_report_leads_with_its_kernels_shares_and_no_column_is_cut_off(open_report):
    load_model_store()
    page = open_report()
    page.set_viewport_size(dict(width=1400, height=900))
    assert page.locator("main h2").first.inner_text() == "Where the time goes"
    assert page.locator("#share .point").count() == 16 and page.locator("#saved .point").count() == 12
    assert column(page, "winners", "Kernel")[0] == "layer_norm_bwd_kernel_row"
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every((e) => e.scrollWidth <= e.clientWidth)")
    assert "| Kernel | Device | Keys |\n" in tunefleet.report().markdown  # None has a baseline.


def test_a_report_says_what_its_shares_leave_out(open_report):
    load_model_store()
    with contextlib.closing(sqlite3.connect("store.db")) as store, store:
        for times in (2, 3, 4):
            store.execute(
                "INSERT INTO call_counts SELECT search_id, ?, job_id, calls * ?, timed_calls, NULL FROM call_counts "
                "WHERE untuned_config IS NOT NULL",
                (f"z{times}.rec", times),
            )
        store.execute("UPDATE winner_times SET default_us = NULL")
    markdown = tunefleet.report().markdown
    assert re.findall(r"### Time in `(.*?)`", markdown) == ["z4.rec", "z3.rec", "z2.rec"] and "for 1 more" in markdown
    assert "For 16 of 16 kernels the untuned config was not timed" in open_report().inner_text("#program-total")
