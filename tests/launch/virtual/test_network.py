"""Nothing leaves a run but requests that only read. Every server here is the test's own."""

import json
import shutil
import socket
import sys
import time
from contextlib import suppress

import pytest

import allocsim
from allocsim._inject.virtual.hosts import serves_files
from allocsim.launch.virtual import sandbox
from allocsim.reports.run import report
from tests.support.torch_python import needs_torch

pytestmark = pytest.mark.skipif(not sandbox.BINARY.exists(), reason="it takes Linux on x86-64")


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize("online", [False, True])
def test_downloads_pass_and_uploads_do_not(guarded, serve, online):
    address, seen = serve(200, {})
    program = f"""
import contextlib, os, urllib.request
open_url = urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open
open_url("{address}")
with contextlib.suppress(urllib.error.URLError):
    open_url("{address}", b"loss=1")
print(os.environ["WANDB_MODE"])
"""
    done, printed = guarded(sys.executable, "-c", program, online=online)
    assert (printed, seen) == ("disabled\n", ["GET", "POST"][: 1 + online])
    assert done.blocked == (() if online else ("a POST request to 127.0.0.1",))


TRACKERS = {
    "mlflow/tracking/_tracking_service/utils.py": """
import os
get_tracking_uri = lambda: os.environ.get("MLFLOW_TRACKING_URI", "local")
_resolve_tracking_uri = lambda uri=None: uri or get_tracking_uri()
set_tracking_uri = None
""",
    "wandb/apis/public/service_api.py": """
class ServiceApi:
    send_api_request = lambda self, request: print(request.graphql_request.query)
""",
    "program.py": """
import contextlib, os
from types import SimpleNamespace as Fields
os.environ["MLFLOW_TRACKING_URI"] = "server"
from mlflow.tracking._tracking_service.utils import _resolve_tracking_uri
from wandb.apis.public.service_api import ServiceApi
print(_resolve_tracking_uri()[:5], _resolve_tracking_uri("server")[:5])
for kind, query in ("graphql", "query"), ("graphql", "mutation"), ("stop_run", "stop"):
    fields = lambda: [(Fields(name=kind + "_request"), None)]
    with contextlib.suppress(ConnectionError):
        request = Fields(ListFields=fields, graphql_request=Fields(query=query))
        ServiceApi().send_api_request(request)
""",
}


def test_trackers_that_the_script_points_at_a_server(guarded, folder):
    """The trackers here are mocks of the modules that choose the server and write to it."""
    for name, text in TRACKERS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    done, printed = guarded(sys.executable, "program.py")
    assert printed.split() == ["file:", "file:", "query"]
    assert done.blocked == ("MLflow's tracking server", "a POST request to Weights & Biases")


SERVERS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
    "unix": (socket.AF_UNIX, socket.SOCK_STREAM, "server.sock"),
    "unix datagrams": (socket.AF_UNIX, socket.SOCK_DGRAM, "server.sock"),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, ""),
}
CONNECT = "client.connect(address); client.send(b'loss')"
SENDS = [(kind, CONNECT) for kind in SERVERS] + [
    (kind, send)
    for kind in ("udp", "unix datagrams")
    for send in ("client.sendto(b'loss', address)", "client.sendmsg([b'loss'], [], 0, address)")
]


def received(server):
    server.setblocking(False)
    with suppress(BlockingIOError):
        if server.type == socket.SOCK_DGRAM:
            return server.recv(9)
        with server.accept()[0] as peer:
            return peer.recv(9)
    return None


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize(("kind", "send"), SENDS)
def test_another_server_on_this_machine_is_refused(python, kind, send, online):
    family, style, address = SERVERS[kind]
    with socket.socket(family, style) as server:
        server.bind(address)
        if style == socket.SOCK_STREAM:
            server.listen()
        program = f"""
            import contextlib, socket, urllib.request
            client, address = socket.socket({family:d}, {style:d}), {server.getsockname()!r}
            with contextlib.suppress(ConnectionRefusedError):
                {send}
        """
        done, _ = python(program, online=online)
        assert (received(server), len(done.blocked)) == ((b"loss", 0) if online else (None, 1))


@pytest.mark.parametrize("kind", SERVERS)
def test_the_jobs_own_processes_talk_to_each_other(python, kind):
    family, style, address = SERVERS[kind]
    program = f"""
        import os, socket
        server, client = (socket.socket({family:d}, {style:d}) for _ in range(2))
        server.bind({address!r})
        address, is_stream = server.getsockname(), server.type == socket.SOCK_STREAM
        is_stream and server.listen()
        if os.fork() == 0:
            {CONNECT}
            os._exit(0)
        print((server.accept()[0] if is_stream else server).recv(9).decode())
    """
    done, printed = python(program)
    assert (printed, done.blocked) == ("loss\n", ())


def test_also_over_http(python):
    program = """
        import http.server, threading, urllib.request
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(6)
                self.send_response(201)
                self.end_headers()
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.handle_request).start()
        print(urllib.request.urlopen(f"http://localhost:{server.server_port}", b"loss=1").status)
    """
    assert python(program)[1] == "201\n"


def test_connecting_only_to_learn_ones_address_is_not_listed(python):
    program = """
        import socket
        (client := socket.socket(type=socket.SOCK_DGRAM)).connect(("127.0.0.1", 9))
        print(client.getsockname()[0])
    """
    done, printed = python(program)
    assert (printed, done.blocked) == ("127.0.0.1\n", ())


@pytest.mark.skipif(not shutil.which("curl"), reason="it takes curl")
def test_a_program_whose_requests_cannot_be_read(guarded, serve):
    address, seen = serve(200, {})
    done, _ = guarded("sh", "-c", f"! curl -s -d loss=1 {address}")
    port = address.rpartition(":")[2]
    assert (seen, done.blocked) == ([], (f"a connection to 127.0.0.1, port {port}",))


CLIENTS = {
    "urllib.request": "send = lambda m, url, data: "
    "client.urlopen(client.Request(url, data, method=m))",
    "urllib3": "send = lambda m, url, data: client.request(m, url, body=data)",
    "requests": "send = lambda m, url, data: client.request(m, url, data=data)",
    "httpx2": "send = lambda m, url, data: client.request(m, url, content=data)",
    "httpx2 async": "send = lambda m, url, data: "
    "asyncio.run(client.AsyncClient().request(m, url, content=data))",
    "aiohttp": "async def ask(m, url, data):\n async with client.request(m, url, data=data): pass\n"
    "send = lambda *request: asyncio.run(ask(*request))",
}
FAILURES = {
    "urllib.request": "client.URLError",
    "urllib3": "client.exceptions.MaxRetryError",
    "requests": "client.ConnectionError",
    "httpx2": "client.ConnectError",
    "aiohttp": "client.ClientConnectorError",
}
REQUESTS = [
    ("GET", "/data", None, True),
    ("GET", "/data", b"loss=1", False),
    ("POST", "/api/models/a/b/paths-info/main", b"paths=x", True),
    ("PUT", "/latest/api/token", None, True),
    ("POST", "/", b"Action=AssumeRoleWithWebIdentity&Version=2011-06-15", True),
    ("POST", "/token", b"grant_type=client_credentials", True),
    ("POST", "/token", b"grant_type=refresh_token", False),
    ("POST", "/", b"Action=PutMetricData", False),
    ("PUT", "/bucket/paths-info/model.pt", b"weights", False),
]


@pytest.mark.parametrize("name", CLIENTS)
def test_each_client_sends_reads_and_logins_alone(python, serve, name):
    module = pytest.importorskip(name.split()[0]).__name__
    address, seen = serve(200, {"Content-Length": "0"})
    program = f"""import asyncio, {module} as client\n{CLIENTS[name]}
for method, path, data, _ in {REQUESTS}:
    try:
        print(send(method, "{address}" + path, data) and 1 or 1)
    except {FAILURES[module]}:
        print(0)
"""
    assert python(program)[1].split() == [str(int(request[-1])) for request in REQUESTS]
    assert seen == [method for method, *_, is_sent in REQUESTS if is_sent]


@pytest.mark.parametrize(
    "send",
    [
        "requests.get(url, data=iter([b'loss']))",
        "httpx2.request('GET', url, content=iter([b'loss']))",
        "c = http.client.HTTPConnection(url[7:]); c.putrequest('GET', '/'); "
        "c.putheader('Content-Length', 4); c.endheaders(); c.send(b'loss'); c.getresponse()",
    ],
)
def test_a_streamed_body_does_not_pass_as_a_read(python, serve, send):
    module = pytest.importorskip(send.split(".")[0].replace("c = http", "http.client")).__name__
    address, seen = serve(200, {"Content-Length": "0"})
    program = f"""
        import contextlib, {module}
        url = "{address}"
        with contextlib.suppress(Exception):
            {send}
    """
    assert (python(program)[0].blocked, seen) == (("a GET request with a body to 127.0.0.1",), [])


@needs_torch
def test_what_a_script_does_without_a_refused_connection_leaves_a_gap(run_script, serve):
    port = serve(200, {})[0].rpartition(":")[2]
    program = f"""
        import socket, subprocess, sys, torch
        asks = "import socket; socket.create_connection(('127.0.0.1', {port}))"
        subprocess.run([sys.executable, "-c", asks])
        try:
            rows = len(socket.create_connection(("127.0.0.1", {port})).recv(99))
        except OSError:
            rows = 1
        try:
            columns = int("many")
        except ValueError:
            columns = 1
        torch.empty(rows, device=0)
        torch.empty(columns, device=0)
    """
    done, _ = run_script(program)
    lines = {*done.virtual_run.other_causes["refusal"]}
    assert (done.status, lines) == (3, {"program.py:4", "program.py:13"})


@needs_torch
@pytest.mark.parametrize(
    "makes_up",
    [
        "layer(x).item()",
        "layer(x).sum().backward(); torch.optim.SGD(layer.parameters()).step()",
        "[layer(x) for _ in range(3)]",
    ],
)
def test_once_it_holds_made_up_results_a_job_reads_from_few_hosts(
    run_script, serve, monkeypatch, makes_up
):
    servers = [serve(200, {"Content-Length": "0"}) for _ in range(4)]
    tracker, hub, store, named = addresses = [address for address, _ in servers]
    monkeypatch.setenv("HF_ENDPOINT", hub)
    program = f"""
        import contextlib, os, subprocess, sys, torch, urllib.request
        os.environ["AWS_ENDPOINT_URL"] = "{store}"
        layer, x = torch.nn.Linear(8, 1).cuda(), torch.ones(8, device=0)
        assert x.sum().item() == 8
        urllib.request.urlopen("{tracker}/data")
        {makes_up}
        for address in {addresses}:
            for body in (None, b"loss"):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(address + "/?loss=1", body)
        ping = "import urllib.request; urllib.request.urlopen('{tracker}/ping')"
        subprocess.run([sys.executable, "-c", ping], check=True)
    """
    done, _ = run_script(program, allow=[named.removeprefix("http://")])
    assert [seen for _, seen in servers] == [["GET"]] * 4
    assert (done.fits, done.unlisted_hosts) == (None, (tracker[7:],))
    assert done.contacted == (tracker[7:],)
    assert "a GET request to 127.0.0.1" in done.blocked
    assert f"--allow {tracker[7:]}." in " ".join(report(done))


@pytest.mark.parametrize(
    ("host", "passes"),
    [
        ("huggingface.co", True),
        ("cas-bridge.xethub.hf.co", True),
        ("my.bucket.s3.eu-west-1.amazonaws.com", True),
        ("ossci-datasets.s3.amazonaws.com", True),
        ("sts.us-east-1.amazonaws.com", True),
        ("Data.Example.org.", True),
        ("tracker.data.example.org", False),
        ("me-trackio.hf.space", False),
        ("nothuggingface.co", False),
        ("s3-log.us-east-1.elb.amazonaws.com", False),
        ("abc.execute-api.us-east-1.amazonaws.com", False),
    ],
)
def test_which_hosts_serve_files(host, passes):
    assert serves_files(host, 443, ["https://data.example.org/sets/"]) == passes


@pytest.mark.parametrize("host", ["", "*.example.org", "example.org:port", "a b"])
def test_what_is_no_host_is_refused(host):
    with pytest.raises(allocsim.InputError, match="takes a host"):
        allocsim.run(["true"], gpu="t4", allow=[host])


def test_the_hubs_refreshed_token_is_kept(python, serve, tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub.utils._oauth_device")
    new = {"access_token": "hf_new", "refresh_token": "second", "expires_in": 10**6}
    address, _ = serve(200, {}, json.dumps(new).encode())
    (home := tmp_path / "home").mkdir()
    (home / "token").write_text("hf_old")
    stored = f"[me]\nhf_token = hf_old\nrefresh_token = first\nexpires_at = {int(time.time())}\n"
    (home / "stored_tokens").write_text(stored)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    assert python("import huggingface_hub as hub; print(hub.get_token())")[1] == "hf_new\n"
    assert (home / "token").read_text() == "hf_new"
    assert "refresh_token = second" in (home / "stored_tokens").read_text()
    assert (home / "token").stat().st_mode & 0o077 == 0


def test_the_hubs_own_client_downloads_and_does_not_upload(python, serve, tmp_path, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    address, seen = serve(404, {"Content-Length": "0"})
    program = f"""
        import contextlib, hf_xet
        session = hf_xet.XetSession()
        login = dict(endpoint="{address}", token="x", token_expiry_unix_secs=2**40)
        with contextlib.suppress(Exception), session.new_file_download_group(**login) as group:
            group.start_download_file(hf_xet.XetFileInfo("ab" * 32, 9), "file")
        with contextlib.suppress(ConnectionError):
            session.new_upload_commit(**login)
    """
    done, _ = python(program)
    assert (set(seen), done.blocked) == ({"GET"}, ("an upload to the Hugging Face hub",))


def test_log_records_are_not_sent(python, serve):
    address, seen = serve(200, {})
    program = f"""
        import logging.handlers
        logging.root.addHandler(logging.handlers.HTTPHandler("{address.split("/")[2]}", "/log"))
        logging.error("loss 1")
    """
    assert (len(python(program)[0].blocked), seen) == (1, [])
