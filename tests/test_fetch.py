"""Fetching, against a mirror on loopback that can be made to misbehave."""

import hashlib
import io
import tarfile
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lap_nb.core.files import read_document, write_document
from lap_nb.core.messages import LapError
from lap_nb.datasets.fetch import REGISTRY, fetch_dataset
from lap_nb.datasets.layouts import BENCHMARKS
from lap_nb.datasets.readers import read_benchmark

DATA = Path(__file__).parents[2] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the published data in ../shared/data")
FILES = {"train70.json": b'["a"]', "test30.json": b'["b"]'}
FILES |= {"csvs/a.csv": b"JACK UP,1,2\n", "csvs/b.csv": b"BRAKE ON,3,4\n"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content, faults = self.server.files.get(self.path), self.server.faults.get(self.path)
        fault = faults.pop(0) if faults else None
        if isinstance(fault, dict):
            self.send_response(429)
            self.send_header("Retry-After", fault["wait"])
            return self.end_headers()
        if content is None or isinstance(fault, int):
            return self.send_error(fault or 404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) - (fault == "short")))
        self.end_headers()
        self.wfile.write(content[:-1] if fault else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mirror(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {f"/o/r/c/{name}": content for name, content in FILES.items()}
    server.faults, server.asked = {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("LAP_NB_MIRROR", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def fetch(tmp_path, change=None, **options):
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    tables = {name: digests.pop(f"csvs/{name}") for name in ("a.csv", "b.csv")}
    listing = "".join(f"{digest}  {name}\n" for name, digest in tables.items())
    large = {"source": "o/r/c/csvs", "folder": "csvs", "files": {n: d[:8] for n, d in tables.items()}}
    large |= {"sha256": hashlib.sha256(listing.encode()).hexdigest(), **(change or {})}
    groups = [{"source": "o/r/c", "folder": "", "files": digests}, large]
    write_document(tmp_path / "registry.json", "downloads", {"datasets": {"niv": groups}})
    return fetch_dataset("niv", tmp_path / "niv", registry=tmp_path / "registry.json", pause=0, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_fetched_folder_can_be_read_and_is_credited(tmp_path, capsys):
    folder = fetch(tmp_path)
    assert contents(folder) == FILES
    assert read_benchmark("niv", folder).split("test")[0].steps[0].action == 8
    said = capsys.readouterr().err
    assert all(
        text in said for text in ("Alayrac", "CC BY-NC", f"{folder}/processed_data", f"{folder}/videos")
    )


@pytest.mark.parametrize("name", ["test30.json", "csvs/b.csv"])
@pytest.mark.parametrize(
    ("faults", "message"),
    [([404], "answered 404"), (["dropped"] * 3, "arrived cut off"), (["short"] * 3, "checksum is wrong")],
)
def test_a_bad_file_is_named_never_kept_and_alone_fetched_again(name, faults, message, mirror, tmp_path):
    mirror.faults[f"/o/r/c/{name}"] = list(faults)
    with pytest.raises(LapError, match=f"{name}: could not be downloaded .*{message}"):
        fetch(tmp_path)
    assert contents(tmp_path / "niv") == {other: FILES[other] for other in FILES if other != name}
    mirror.asked.clear()
    assert contents(fetch(tmp_path)) == FILES
    assert mirror.asked == [f"/o/r/c/{name}"]


def test_a_passing_fault_is_retried(mirror, tmp_path):
    mirror.faults = {"/o/r/c/test30.json": [429, "dropped"], "/o/r/c/csvs/a.csv": [503]}
    assert contents(fetch(tmp_path)) == FILES


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date, mirror, tmp_path, monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    mirror.faults = {"/o/r/c/test30.json": [{"wait": formatdate(time.time() + 500) if as_date else "500"}]}
    assert contents(fetch(tmp_path)) == FILES
    assert 300 < max(slept) <= 500


def test_a_long_wait_is_left_to_the_user(mirror, tmp_path):
    mirror.faults = {"/o/r/c/test30.json": [{"wait": "3600"}]}
    with pytest.raises(LapError, match="come back in 60 minutes"):
        fetch(tmp_path)
    assert mirror.asked.count("/o/r/c/test30.json") == 1


ARCHIVE = "/o/r/archive/c.tar.gz"


@pytest.fixture
def archived(mirror, monkeypatch):
    """A mirror with an archive, which has a stray file and a wrong `b.csv`."""
    monkeypatch.setattr("lap_nb.datasets.fetch._MANY_FILES", 2)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in (FILES | {"csvs/b.csv": b"changed", "../stray": b"x"}).items():
            member = tarfile.TarInfo(f"r-c/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    mirror.files[ARCHIVE] = packed.getvalue()
    return mirror


def test_many_files_come_from_one_archive_and_each_is_checked(archived, tmp_path):
    assert contents(fetch(tmp_path)) == FILES and not (tmp_path / "stray").exists()
    assert archived.asked == [ARCHIVE, "/o/r/c/csvs/b.csv"]


def test_a_failing_archive_does_not_turn_into_many_requests(archived, tmp_path):
    archived.faults[ARCHIVE] = [503, 429, 503]
    with pytest.raises(LapError, match="answered 503"):
        fetch(tmp_path)
    archived.files[ARCHIVE] = archived.files[ARCHIVE][:40]
    with pytest.raises(LapError, match="cut off"):
        fetch(tmp_path)
    assert archived.asked == [ARCHIVE] * 6
    del archived.files[ARCHIVE]
    assert contents(fetch(tmp_path)) == FILES


def test_a_users_own_file_is_kept(tmp_path):
    for edit in (b"first", b"second"):
        (fetch(tmp_path) / "test30.json").write_bytes(edit)
    assert contents(fetch(tmp_path)) == FILES | {"test30.json.old1": b"first", "test30.json.old2": b"second"}


def test_a_large_group_must_match_its_full_digest(tmp_path):
    with pytest.raises(LapError, match="csvs: does not match its checksum"):
        fetch(tmp_path, {"sha256": "0" * 64})


def test_an_empty_mirror_is_given_up_early_and_its_password_not_shown(mirror, tmp_path):
    with pytest.raises(LapError, match="Other files still missing: 2,754") as raised:
        fetch_dataset("crosstask", tmp_path, base_url=f"http://me:made-up@127.0.0.1:{mirror.server_port}")
    assert 10 < len(mirror.asked) <= 20 and "made-up" not in str(raised.value)


def test_bad_arguments(tmp_path):
    with pytest.raises(LapError, match="Did you mean 'coin'"):
        fetch_dataset("coins", tmp_path)
    with pytest.raises(LapError, match="not a web address"):
        fetch(tmp_path, base_url="some/folder")
    (tmp_path / "niv").write_text("a file in the way")
    with pytest.raises(LapError, match="niv: cannot be written"):
        fetch(tmp_path)


@needs_data
@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_packaged_checksums_are_those_of_the_published_files(name, mirror, tmp_path):
    if not (DATA / name).is_dir():
        pytest.skip(f"needs {name} beside the other published data")
    for group in read_document(REGISTRY, "downloads")["datasets"][name]:
        (tmp_path / group["folder"]).mkdir(parents=True, exist_ok=True)
        first, *others = (Path(group["folder"], file) for file in group["files"])
        mirror.files[f"/{group['source']}/{first.name}"] = (DATA / name / first).read_bytes()
        for file in others:
            (tmp_path / file).symlink_to(DATA / name / file)
    fetch_dataset(name, tmp_path)
    assert len(mirror.asked) == len(mirror.files) - len(FILES)
    assert read_benchmark(name, tmp_path).notes.get("left_out", {}).keys() <= {"no step vectors"}
