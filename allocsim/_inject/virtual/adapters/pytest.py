"""A plugin for pytest: every test runs to its end, and the reports are kept."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....run_record import Journal
from ...pytest_limits import MARKER, NAME, Limits
from ..journal import ended_processes, run_config, run_everything, write_journal
from ..stopping import abort_run

# The options that name a report, by the plugin that writes it. A project may use the same names.
_REPORTS = {
    "_pytest.junitxml": "xmlpath",
    "_pytest.helpconfig": "debug",
    "pytest_html": "htmlpath",
    "pytest_reportlog": "report_log",
    "pytest_csv": "csv_path",
    "pytest_md_report": "md_report_output",
    "ctrf": "ctrf",
}
_ALLURES_FILES = ("*-result.json", "*-container.json", "*-attachment*")
# For each of pytest-cov's reports, the setting that holds its usual place.
_COVERAGE = {"xml": "output", "html": "directory", "json": "output", "lcov": "output"}

_test_ends: list[float] = []

run_everything()  # Now, as a conftest.py may import torch.


def pytest_configure(config: Any) -> None:
    write_journal(Journal(under_pytest=[os.getpid()]))
    # This Python may lack allocsim, and an unknown marker would let every test pass.
    config.addinivalue_line("markers", f"{MARKER}(size): checked on allocsim's virtual GPU")
    config.pluginmanager.register(Limits(run_config().python, _mend_stacks, ended_processes), NAME)


def _mend_stacks(snapshot: dict[str, Any]) -> None:
    from ..run_info import mend_stacks

    mend_stacks(snapshot)


def pytest_sessionstart(session: Any) -> None:
    """Names the reports now, as the run may be stopped before its end."""
    for name in _reports(session.config):
        if path := _path(session.config, name):
            write_journal(Journal(kept=[str(path)]))


def pytest_collection_finish(session: Any) -> None:
    if run_config().steps and any(item.get_closest_marker(MARKER) for item in session.items):
        abort_run(f"--steps would end it before {MARKER} has judged each test. Leave --steps out")


def pytest_runtest_logfinish() -> None:
    _test_ends[:] = [time.time()]


def pytest_unconfigure(config: Any) -> None:
    """Names the files of the reports that are folders. The tests may have written there too."""
    files: list[Path] = []
    if folder := _path(config, _option(config, "allure_pytest", "allure_report_dir")):
        files += (file for pattern in _ALLURES_FILES for file in folder.glob(pattern))
    if folder := _path(config, _coverage_reports(config).get("html")):
        since = max(_test_ends, default=time.time())
        files += (file for file in folder.glob("*") if file.lstat().st_mtime > since)
    for file in files:
        write_journal(Journal(kept=[str(file)]))


def _path(config: Any, name: object) -> Path | None:
    if not (isinstance(name, (str, os.PathLike)) and name):
        return None
    return Path(config.invocation_params.dir, Path(os.path.expandvars(name)).expanduser()).resolve()


def _option(config: Any, plugin: str, name: str) -> Any:
    """None unless that plugin is loaded."""
    modules = (getattr(each, "__name__", "") for each in config.pluginmanager.get_plugins())
    is_loaded = any(f"{each}.".startswith(f"{plugin}.") for each in modules)
    return getattr(config.option, name, None) if is_loaded else None


def _reports(config: Any) -> Iterator[object]:
    yield from (_option(config, plugin, name) for plugin, name in _REPORTS.items())
    if config.pluginmanager.has_plugin("logging"):
        yield config.option.log_file or config.getini("log_file")
    if _option(config, "pytest_jsonreport", "json_report"):
        yield config.option.json_report_file
    if page := _option(config, "pytest_html", "htmlpath"):
        yield Path(page).with_name("assets") / "style.css"
    yield from _coverage_reports(config).values()


def _coverage_reports(config: Any) -> dict[str, object]:
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return {}
    usual = controller.cov.get_option
    asked = {k: place for k, place in dict(controller.cov_report).items() if k in _COVERAGE}
    places = {kind: place or usual(f"{kind}:{_COVERAGE[kind]}") for kind, place in asked.items()}
    return {"data": usual("run:data_file"), **places}
