"""The commands in examples/crontab and examples/kubernetes.yaml, with local paths in place of theirs."""

import json
import os
import subprocess
import sys
import urllib.request
from datetime import date, timedelta
from pathlib import Path

import pytest
import yaml
from support import COMMAND, click_table, command, summary, write_csv
from support.manual import ROOT
from support.services import free_port, running

import sparseloom as sl


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(day):
    folder = Path("logs", str(day))
    folder.mkdir(parents=True)
    write_csv(click_table(200), folder / "part-0")
    (folder / "_SUCCESS").touch()


def test_the_crontab_trains_on_yesterday_and_has_nothing_to_mail():
    first, yesterday, today = (date.today() - timedelta(days=days) for days in (2, 1, 0))
    for day in (first, yesterday):
        write(day)
    command("train", "logs/{day}/part-*", "--days", first, "--model=fm", "--out=runs/clicks")

    entry = (ROOT / "examples/crontab").read_text().splitlines()[-1].split(maxsplit=5)[-1]
    assert "%" not in entry.replace(r"\%", "")
    line = entry.replace(r"\%", "%").replace("/data/", "")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    result = subprocess.run(["sh", "-c", line], env={**os.environ, "PATH": path}, capture_output=True, text=True)
    if date.today() != today:
        pytest.skip("Midnight has passed.")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert summary("runs/clicks")["day"] == str(yesterday)


def test_the_manifests_server_answers_from_what_its_follower_publishes():
    port = free_port()
    manifest = (ROOT / "examples/kubernetes.yaml").read_text()
    manifest = manifest.replace("s3://", "").replace("0.0.0.0", "127.0.0.1").replace("8000", str(port))
    *deployments, _ = yaml.safe_load_all(manifest)
    follower, server = (deployment["spec"]["template"]["spec"]["containers"][0] for deployment in deployments)

    write("2026-01-01")
    command(*follower["args"], "--model=fm", "--batch-size=200", "--max-steps=1")

    environment = os.environ | {variable["name"]: "a" * 64 for variable in server["env"]}
    with running(*COMMAND, *server["args"], env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == f"listening on 127.0.0.1:{port}\n"
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        probe = server["readinessProbe"]["httpGet"]
        with client.open(f"http://127.0.0.1:{probe['port']}{probe['path']}") as answer:
            assert answer.status == 200

        rows = click_table(1).drop_columns("click")
        body = json.dumps({"instances": rows.to_pylist()}).encode()
        headers = {"Authorization": f"Bearer {'a' * 64}", "Content-Type": "application/json"}
        with client.open(urllib.request.Request(f"http://127.0.0.1:{port}/v1/predict", body, headers)) as answer:
            assert json.load(answer)["predictions"] == pytest.approx(sl.load("models/clicks").predict(rows).tolist())
