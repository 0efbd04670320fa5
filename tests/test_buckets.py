"""Runs and data in `gs://`, against an emulator on loopback."""

import json
import urllib.parse
import urllib.request

import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from tests.datasets import generate
from tests.processes import complete, free_port, started, wait_for
from tests.support import TINY, rows, spnet


class Bucket:
    def __init__(self, port, home):
        self.url = f"http://127.0.0.1:{port}"
        # Every client goes to the emulator, and none finds credentials or looks for more.
        endpoints = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL", "CLOUD_STORAGE_EMULATOR_ENDPOINT")
        self.variables = dict.fromkeys(endpoints, self.url) | {
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(home / "none.json"),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS_TOKEN": "anon",
        }

    def upload(self, folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            name = urllib.parse.quote(path.relative_to(folder.parent).as_posix(), safe="")
            url = f"{self.url}/upload/storage/v1/b/bucket/o?uploadType=media&name={name}"
            urllib.request.urlopen(
                urllib.request.Request(url, path.read_bytes(), {"Content-Type": "application/octet-stream"})
            ).close()

    def read(self, name):
        with urllib.request.urlopen(f"{self.url}/bucket/{name}") as response:
            return response.read()

    def names(self):
        with urllib.request.urlopen(f"{self.url}/storage/v1/b/bucket/o") as response:
            return [item["name"] for item in json.load(response).get("items", [])]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    def download(request, response, storage, *, original=objects.download):
        """With the header that Cloud Storage sends and the emulator leaves out. TensorStore needs it."""
        original(request, response, storage)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    monkeypatch.setattr(objects, "download", download)
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield Bucket(port, tmp_path)


@pytest.mark.parametrize("name", ["camvid", "tfds"])
def test_data_in_a_bucket_reads_as_on_disk(name, bucket, tmp_path):
    generate("camvid", tmp_path / "camvid")
    spnet("data", "build", "camvid", f"data.root={tmp_path}/camvid", "--output", tmp_path / "tfds")
    bucket.upload(tmp_path / name)
    check = "data", "check", "quickstart", f"data.name={name}"
    spnet(*check, f"data.root={tmp_path / name}", "--output", tmp_path / "out")
    complete(*check, f"data.root=gs://bucket/{name}", "--output", "gs://bucket/out", variables=bucket.variables)
    assert bucket.read("out/summary.json") == (tmp_path / "out/summary.json").read_bytes()


@pytest.mark.slow
def test_a_run_in_a_bucket_is_guarded_killed_resumed_and_scored(bucket, tmp_path):
    settings = ("train", *TINY, "train.steps=300", "train.checkpoint_every=40", "train.eval_every=200")
    complete(*settings, f"run_dir={tmp_path}/local")
    command, options = (*settings, "run_dir=gs://bucket/run"), {"variables": bucket.variables}
    with started(*command, **options) as process:
        wait_for(lambda: "run/checkpoints/80/info.json" in bucket.names(), process)
    with started(*command, **options) as process:
        assert "Resuming" in next(line for line in process.stdout if "gs://bucket/run at step" in line)
        assert process.wait(600) == 0, process.stdout.read()
    (tmp_path / "metrics.jsonl").write_bytes(bucket.read("run/metrics.jsonl"))
    assert rows(tmp_path, "loss") == rows(tmp_path / "local", "loss")
    assert len([name for name in bucket.names() if name.endswith("info.json")]) <= 3
    assert any("tfevents" in name for name in bucket.names())

    complete("eval", "gs://bucket/run", **options)
    assert json.loads(bucket.read("run/eval/val/metrics.json"))["miou"] == rows(tmp_path / "local", "miou")[-1][1]

    endless = "train", *TINY, "train.steps=1000000", "train.log_every=100", "run_dir=gs://bucket/busy"
    with started(*endless, **options) as process:
        wait_for(lambda: "busy/config.yaml" in bucket.names(), process)
        assert "Another trainer" in complete(*endless, status=2, **options)
        assert process.poll() is None
