import csv
import http.client
import io
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from helpers import ROOT, synthetic_root
from web_helpers import serving

from coral_lightning import load

ONNX_FILE = ROOT / "tests/fixtures/model_v2.onnx"


@pytest.fixture(scope="module")
def server(isolated):
    with serving("serve", f"model={ONNX_FILE}") as running:
        yield running


@pytest.fixture
def images(trained):
    return sorted(synthetic_root(trained).glob("*/*"))[::20]


def uploads(images):
    return [("files", (image.name, image.read_bytes())) for image in images]


def test_rows_equal_predicts_even_for_many_clients_and_a_bad_file_spoils_nothing(server, images):
    def post(start):
        files = [*uploads(images[start : start + 2]), ("files", ("<b>.png", b"no image"))]
        return httpx.post(f"{server.url}predict?probabilities=true", files=files).json()

    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(post, range(len(images) - 1)))
    expected = [
        dict(row) | {"path": image.name}
        for row, image in zip(load(ONNX_FILE).stream(images, probabilities=True), images, strict=True)
    ]
    for start, (*rows, bad) in enumerate(answers):
        assert rows == [pytest.approx(row, abs=1e-5) for row in expected[start : start + 2]]
        assert (bad["path"], bad["prediction"]) == ("<b>.png", None) and "damaged" in bad["error"]


@pytest.mark.parametrize("headers", [{"host": "other.example"}, {"origin": "http://other.example"}, {"origin": "null"}])
def test_other_websites_are_refused(server, images, headers):
    assert httpx.get(server.url, headers=headers).status_code == 403
    assert httpx.post(f"{server.url}predict", files=uploads(images[:1]), headers=headers).status_code == 403


def test_a_large_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=5)
    connection.request("POST", "/predict", headers={"content-length": "300000000"})
    assert connection.getresponse().status == 413
    connection.close()


def test_it_describes_itself_and_loads_nothing_from_elsewhere(server):
    assert httpx.get(f"{server.url}health").status_code == 200 and httpx.get(f"{server.url}docs").status_code == 404
    assert "/predict" in httpx.get(f"{server.url}openapi.json").json()["paths"]
    assert "default-src 'self'" in httpx.get(server.url).headers["content-security-policy"]
    assert httpx.get(f"{server.url}static/%2e%2e/server.py").status_code == 404


def test_the_table_keeps_names_as_text(server):
    text = httpx.post(f"{server.url}table", json=[{"path": "=1+1.png", "prediction": "@x", "unfamiliar": False}]).text
    assert list(csv.reader(io.StringIO(text)))[1] == ["./=1+1.png", "'@x", "false"]


def test_a_port_in_use_gets_a_sentence(server, cli):
    assert "choose another port" in cli("serve", f"model={ONNX_FILE}", f"port={server.port}").error


def test_any_other_address_needs_the_token():
    with (
        serving("serve", f"model={ONNX_FILE}", "host=0.0.0.0") as running,
        httpx.Client(follow_redirects=True) as browser,
    ):
        assert [
            browser.get(f"{running.url}{path}").status_code for path in ("", "model", "?token=wrong", "health")
        ] == [401, 401, 401, 200]
        assert httpx.get(f"{running.url}model", headers={"authorization": f"Bearer {running.token}"}).status_code == 200
        assert browser.get(f"{running.url}?token={running.token}").url == running.url
        assert browser.get(f"{running.url}model").status_code == 200


def test_sigterm_finishes_the_request_in_hand_and_no_torch_is_needed(images, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch')")
    request = httpx.Request("POST", "http://127.0.0.1/predict", files=uploads(images))
    body = request.read()
    with serving("serve", f"model={ONNX_FILE}", cwd=tmp_path) as running:
        connection = http.client.HTTPConnection("127.0.0.1", running.port, timeout=20)
        connection.request("POST", "/predict", body[:100], dict(request.headers))
        assert httpx.get(f"{running.url}health").status_code == 200
        running.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        connection.send(body[100:])
        assert connection.getresponse().read().count(b'"prediction"') == len(images) and running.process.wait(20) == 0
        connection.close()
