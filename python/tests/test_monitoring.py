"""The status page in a browser, and the metrics as Prometheus checks them."""

import html
import re
import ssl
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from support import GRADMILL, eventually, run

KEY = "<script>document.body.append('in' + 'jected')</script>"
TRAIN = f"""
import time, numpy as np, gradmill as gm
with gm.create("dist_sync") as kv:
    weights = np.ones(500_000, np.float32)
    kv.init([{KEY!r}, "<script>"], [weights, weights[:9]])
    kv.init_table("table", dim=8)
    kv.set_rows("table", np.arange(1000), np.ones((1000, 8), np.float32))
    while True:
        time.sleep(0.2 if kv.rank == 1 else 0)
        kv.pushpull({KEY!r}, weights, out=weights)
"""


def fetch(url, token, **options):
    request = Request(url, headers={"Authorization": f"Bearer {token}"})
    with urlopen(request, **options) as response:
        return response.read().decode()


def browse(url, token, folder):
    """Returns the page's markup after a browser has run the page's script."""
    flags = ["--headless", "--no-sandbox", "--virtual-time-budget=90", "--dump-dom"]
    # The browser must connect to nothing but the page.
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    page = run("chromium", *flags, f"--user-data-dir={folder}", url.replace("//", f"//me:{token}@"))
    return page[page.index("<body") : page.rindex("<script>\n")]


def text_of(page, name):
    inner = re.search(rf'<(\w+) id="{name}">(.*?)</\1>', page)[2]
    return html.unescape(re.sub("<.*?>", " ", inner))


@pytest.fixture
def launched(new_job):
    """Launches a job whose worker 1 is slow. Gives the launcher, the page's URL and the token."""
    job = new_job(3, 2, GRADMILL_HTTP="127.0.0.1:0")
    launcher = job.process(GRADMILL, "launch", "--", sys.executable, "-c", TRAIN)
    token = Path(launcher.await_log(r"password is in (\S+)\n")[1])
    assert token.stat().st_mode & 0o077 == 0
    yield launcher, launcher.await_log(r"page is at (\S+)\n")[1], token.read_text()
    secret = token.read_text()
    launcher.child.terminate()
    assert secret not in launcher.ends_with(143) and not token.exists()


def test_the_page_names_the_straggler_and_shows_names_as_text(launched, tmp_path):
    _, url, token = launched

    def settled():
        page = browse(url, token, tmp_path / "profile")
        return "Slowed" in text_of(page, "headline") and text_of(page, "rate") != "0" and page

    page = eventually(settled)
    assert text_of(page, "headline") == "Slowed by worker 1"
    assert 0 < float(text_of(page, "rate")) < 6
    assert [text_of(page, role).count("alive") for role in ["workers", "servers"]] == [3, 2]
    keys = text_of(page, "keys")
    assert re.search(r"jected.* 2 MB .*table.* kB .*\"<script>\" +36 B", keys), keys
    assert "<script" not in page and "injected" not in page


def test_promtool_passes_the_metrics_of_every_role(launched):
    launcher, url, token = launched
    own = [
        launcher.await_log(rf"{node}: its metrics are at (\S+)\n")[1]
        for node in ["server 1", "worker 2"]
    ]
    for source, series in [
        (f"{url}metrics", 'gradmill_round_seconds_count{rank="1",role="server"}'),
        (own[0], 'gradmill_worker_awaited_seconds_total{rank="1",role="server",worker="2"}'),
        (own[1], 'gradmill_call_seconds_count{rank="2",role="worker"}'),
    ]:
        eventually(lambda source=source, series=series: series in fetch(source, token))
        run("promtool", "check", "metrics", input=fetch(source, token))


def test_the_page_takes_the_jobs_tls(new_job, tmp_path):
    files = {"GRADMILL_TLS_CERT": tmp_path / "cert", "GRADMILL_TLS_KEY": tmp_path / "key"}
    subject = ["-subj", "/CN=job", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(
        "openssl",
        "req",
        "-x509",
        "-nodes",
        *subject,
        "-out",
        "cert",
        "-keyout",
        "key",
        cwd=tmp_path,
    )
    job = new_job(1, GRADMILL_HTTP="127.0.0.1:0", GRADMILL_TOKEN="secret", **files)
    url = job.process(GRADMILL, "scheduler").await_log(r"page is at (https\S+)\n")[1]
    trusting = ssl.create_default_context(cafile=tmp_path / "cert")
    assert "<title>gradmill" in fetch(url, "secret", context=trusting)
    with pytest.raises(HTTPError) as refusal:
        fetch(url.replace("https", "http"), "secret")
    assert b"needs TLS" in refusal.value.read()
