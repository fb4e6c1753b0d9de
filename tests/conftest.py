import http.server
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

import allocsim
from allocsim.launch.virtual import LIBRARY, virtual_card
from tests.support.cards import REROUTING, card_with

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")
os.environ["COLUMNS"] = "80"

# A shell's & and nohup leave these ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text or a pickled object to a file whose name says nothing of its format."""

    def write(content, name="trace"):
        if isinstance(content, str):
            content = content.encode()
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return path

    return write


@pytest.fixture
def load(save):
    return lambda content: allocsim.load(save(content))


@pytest.fixture
def refusal(load):
    """The message with which some content is refused."""

    def message(content):
        with pytest.raises(allocsim.InputError) as caught:
            load(content)
        return str(caught.value)

    return message


@pytest.fixture
def command_line(pytestconfig):
    """Runs allocsim. Gives what it printed, or with a status of 2 its message."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "allocsim", *map(str, arguments)]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, **options)
        assert done.returncode == status, done.stderr
        assert (done.stdout if status == 2 else done.stderr) == b""
        return (done.stderr if status == 2 else done.stdout).decode()

    return run


@pytest.fixture
def plug_in(monkeypatch):
    """Gives the processes that the test starts a virtual GPU.

    Unless it is `preloaded` as for PyTorch, it acts as a card does for the probe: the libraries are
    found by name, and the context grows as they start. With `rerouted`, CuPy and cuda-python's
    runtime reach it too.
    """
    if not LIBRARY.exists():
        pytest.skip("the virtual GPU runs on Linux only")
    with ExitStack() as cards:

        def plug(gpu=None, rerouted=False, preloaded=False, **options):
            gpu = gpu or card_with()
            variables = cards.enter_context(virtual_card(gpu, **options))
            if not preloaded:
                del variables["LD_PRELOAD"]
                for name in (
                    "libcublas.so.13",
                    "libcublasLt.so.13",
                    "libcudnn.so.9",
                    "libcusolver.so.12",
                    "libnccl.so.2",
                ):
                    Path(variables["TRITON_LIBCUDA_PATH"], name).symlink_to(LIBRARY)
            for name, value in variables.items():
                monkeypatch.setenv(name, str(value))
            if rerouted:
                if not find_spec("cupy"):
                    pytest.skip("CuPy has no build for this Python")
                monkeypatch.setenv("PYTHONPATH", REROUTING, prepend=os.pathsep)

        yield plug


@pytest.fixture
def serve():
    """Starts a local server with one answer. Gives its address, and the methods it has seen."""
    with ExitStack() as servers:

        def start(status, headers, body=b""):
            seen = []

            class Handler(http.server.BaseHTTPRequestHandler):
                def do_GET(self):
                    seen.append(self.command)
                    self.rfile.read(int(self.headers["Content-Length"] or 0))
                    self.send_response(status)
                    for header in headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(body)

                do_POST = do_PUT = do_HEAD = do_GET  # noqa: N815

            server = servers.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever).start()
            servers.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}", seen

        yield start


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. Afterwards no console message and no request beyond the file may have come."""
    complaints, pages = [], []

    def open_page(html, **options):
        (path := tmp_path / f"{len(pages)}.html").write_text(html, "utf-8")
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on(
            "request",
            lambda request: request.url == path.as_uri() or complaints.append(request.url),
        )
        page.goto(path.as_uri())
        if "<iframe" not in html:
            page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []
