"""What is particular to S3, on a real server. A proxy before it plays the outages, and what only AWS does."""

import secrets
import socket
import threading
import time
from itertools import count

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from support import command, train
from support.file_servers import Proxy
from support.services import wait_until

import sparseloom as sl
from sparseloom import notices
from sparseloom.data import discovery
from sparseloom.data.formats.detect import open_file
from sparseloom.fs import files, s3_upload

pytestmark = pytest.mark.xdist_group("file servers")


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def folder(s3):
    return files.locate(s3.root) / secrets.token_hex(4)


def put(s3, key, content=b""):
    s3.client.put_object(Bucket="bucket", Key=key, Body=content)


def save_and_restore(place):
    store, restored = sl.Store(), sl.Store()
    for _ in range(2):
        store.table("t", 8).push(np.arange(500), np.ones((500, 8)))
        store.save(place, keep=1)
    restored.restore(place)
    assert restored.fingerprint() == store.fingerprint()


@pytest.mark.parametrize("hides_absence", [False, True], ids=["404", "403 as on AWS"])
def test_rights_to_one_prefix_are_enough(hides_absence, proxy, clicks, monkeypatch):
    def deny_what_is_absent(request):
        reply = request.forward()
        return refusal(403, "AccessDenied") if reply[0] == 404 and hides_absence else reply

    proxy.meddle = deny_what_is_absent
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "team")
    ours = "s3://bucket/teams/ours"
    save_and_restore(ours if hides_absence else f"{ours}/store")
    with files.create(files.locate(f"{ours}/data/a.parquet")) as file:
        pq.write_table(clicks[:500], file)
    train(f"{ours}/data", out=f"{ours}/runs/{hides_absence}", model="lr", epochs=1)
    assert all(path.startswith("/bucket/teams/ours/") for method, path in proxy.requests if method == "PUT")
    with pytest.raises(sl.StorageError, match="Access is denied"):
        sl.Store().save("s3://bucket/teams/theirs")


def test_failures_of_every_passing_kind_are_waited_out(proxy, folder):
    numbers, started = count(), time.monotonic()

    def fail_often(request):
        if time.monotonic() < started + 3.5:
            return refusal(503, "SlowDown")
        match next(numbers) % 15:
            case 0:
                return refusal(500, "InternalError")
            case 5:
                request.forward()
                raise ConnectionResetError  # The request is carried out, and its reply is lost.
        status, headers, body = request.forward()
        is_first_read = "Range" in request.headers and proxy.requests.count(("GET", request.path)) == 1
        return status, headers, body[:-9] if is_first_read else body

    proxy.meddle = fail_often
    save_and_restore(str(folder))


def test_a_long_outage_ends_with_its_cause_and_a_wrong_address_at_once(proxy, folder, monkeypatch):
    monkeypatch.setattr("sparseloom.fs.outages._are_addresses_trusted", False)  # Another test's worker may set it.
    closed = "s3://bucket/run?endpoint_override=127.0.0.1:1&scheme=http"
    assert "Try again when the server is back" in command("inspect", closed, code=2)
    assert "bucket does not exist" in command("inspect", "s3://no-such-bucket/run", code=2)

    proxy.meddle = lambda request: refusal(503, "SlowDown")
    monkeypatch.setenv("SPARSELOOM_STORAGE_TIMEOUT", "0.3")
    monkeypatch.setattr("sparseloom.fs.outages._SECS_BEFORE_NOTICE", -1)
    with notices.collected() as told, pytest.raises(sl.StorageError, match=r"S3 answers 503.*try again later"):
        sl.Store().save(str(folder))
    assert "Trying again for up to 0.3 seconds" in told[0]


def test_a_503_in_the_middle_of_a_parquet_file_is_not_damage(proxy, folder, clicks, monkeypatch):
    with files.create(folder / "a.parquet") as file:
        pq.write_table(clicks, file)
    monkeypatch.setenv("SPARSELOOM_STORAGE_TIMEOUT", "0")
    for num_answered in (1, 2):  # Its start, and then its footer too.
        reads = count()
        proxy.meddle = lambda request, reads=reads, num_answered=num_answered: (
            "Range" in request.headers and next(reads) >= num_answered and refusal(503, "SlowDown")
        )
        assert "S3 answers 503" in command("peek", folder, code=2)


def test_an_empty_key_does_not_hide_the_folder_of_its_name(s3, folder):
    for name in ("logs", "logs/day=1"):
        put(s3, f"{folder.key}/{name}")
    put(s3, f"{folder.key}/logs/day=1/a.csv", b"label,a\n1,x\n")
    put(s3, f"{folder.key}/logs/empty.csv")
    for given in (folder, folder / "logs", folder / "*/*"):
        assert [file.path.name for file in discovery.find(str(given))] == ["a.csv", "empty.csv"]


def test_a_listing_as_aws_gives_it(proxy):
    """With a key and a folder of one name, which SeaweedFS can't hold, and with an empty page that isn't the last."""

    def page(keys="", folders="", rest="<IsTruncated>false</IsTruncated>"):
        items = [f"<Contents><Key>{key}</Key><Size>{int('full' in key)}</Size></Contents>" for key in keys.split()]
        items += [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders.split()]
        return 200, {}, f"<ListBucketResult>{''.join(items)}{rest}</ListBucketResult>".encode()

    def listing(request):
        if request.command == "HEAD":
            return 200, {"ETag": '"0"'}, b""
        if "continuation-token" not in request.path:
            return page(rest="<IsTruncated>true</IsTruncated><NextContinuationToken>2</NextContinuationToken>")
        return page(keys="a/ a/marked a/full a/empty", folders="a/marked/ a/full/ a//")

    proxy.meddle = listing
    marked = files.locate("s3://bucket/a")
    with notices.collected() as told:
        assert {path.name: path.is_dir() for path in marked.iterdir()} == {"empty": 0, "full": 0, "marked": 1}
    assert marked.is_dir()
    assert [text.split()[4] for text in told] == ["s3://bucket/a//", "s3://bucket/a/full/"]

    proxy.meddle = lambda request: (200, {}, b"<html>Sign in</html>")
    with pytest.raises(OSError, match="not a whole listing"):
        marked.iterdir()


def test_the_config_files_endpoint_region_and_virtual_hosts(s3, proxy, folder, tmp_path, monkeypatch):
    settings = (
        f"endpoint_url = http://s3.test:{proxy.server_port}\nregion = eu-west-3\ns3 =\n  addressing_style = virtual"
    )
    (tmp_path / "config").write_text(f"[profile work]\n{settings}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    resolve, seen = socket.getaddrinfo, set()
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    proxy.meddle = lambda request: seen.add((request.headers["Host"], request.headers["Authorization"].split("/")[2]))
    save_and_restore(str(folder))
    assert seen == {(f"bucket.s3.test:{proxy.server_port}", "eu-west-3")}
    assert folder.s3_endpoint() == (f"http://s3.test:{proxy.server_port}", "eu-west-3", True)

    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "profile (absent) could not be found" in command("inspect", folder, code=2)


def test_a_buckets_own_region_outranks_the_variable(proxy, folder):
    moved = refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "ap-south-1"})
    proxy.meddle = lambda request: "/ap-south-1/" not in request.headers["Authorization"] and moved
    save_and_restore(str(folder))


def test_a_slow_server_holds_the_writer_back(s3, proxy, folder, monkeypatch):
    part = 5 << 20  # The least that S3 takes.
    monkeypatch.setattr(s3_upload, "PART_BYTES", part)
    monkeypatch.setattr(s3_upload, "_PARTS_PER_DOUBLING", 5)
    is_open, sizes, written = threading.Event(), {}, []

    def hold_parts_and_lose_the_last_reply(request):
        if "partNumber" in request.path:
            sizes[request.path] = len(request.body)
            is_open.wait()
        elif "uploadId" in request.path:
            attempts = proxy.requests.count(("POST", request.path))
            if attempts == 1:
                return refusal(200, "InternalError")  # As AWS may, having sent its status before it knew.
            if attempts > 2:
                return refusal(404, "NoSuchUpload")
            request.forward()
            raise ConnectionResetError
        return None

    def write():
        with files.create(folder / "large") as file:
            for start in range(0, len(content), part // 2):
                written.append(file.write(content[start : start + part // 2]))
        written.append("all")

    content = np.random.default_rng(0).bytes(7 * part + 9)
    proxy.meddle = hold_parts_and_lose_the_last_reply
    writer = threading.Thread(target=write)
    writer.start()
    wait_until(lambda: len(sizes) == 4)
    time.sleep(0.2)
    held_at = sum(written)
    is_open.set()
    writer.join()
    assert (held_at < 5 * part, written[-1]) == (True, "all")
    assert sorted(sizes.values()) == [9, *[part] * 5, 2 * part]
    arrow = pyarrow.fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{s3.port}", region="us-east-1")
    assert arrow.open_input_file(f"bucket/{folder.key}/large").read() == content


def test_an_interrupted_upload_leaves_the_old_file_and_no_parts(s3, folder, monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", 1000)
    put(s3, f"{folder.key}/file", b"old")

    def write():
        with files.replace(folder / "file") as file:
            file.write(bytes(9000))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert (folder / "file").read_bytes() == b"old"
    assert not s3.client.list_multipart_uploads(Bucket="bucket", Prefix=folder.key).get("Uploads")


def test_a_writer_that_dies_before_its_content_leaves_no_empty_file(s3, proxy, folder):
    def send_only_the_headers(request):
        headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items() if name != "Expect")
        with socket.create_connection(("127.0.0.1", s3.port)) as connection:
            connection.sendall(f"PUT {request.path} HTTP/1.1\r\n{headers}\r\n".encode())
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
        return refusal(400, "Killed")

    proxy.meddle = lambda request: request.command == "PUT" and send_only_the_headers(request)
    with pytest.raises(OSError, match="Killed"), files.replace(folder / "head.json") as file:
        file.write(b"{}")
    assert not (folder / "head.json").exists()


def test_a_parquet_file_is_read_in_few_requests_and_never_as_two_versions(proxy, folder, clicks):
    def write(rows):
        with files.create(folder / "a.parquet") as file:
            pq.write_table(rows, file, row_group_size=200)

    write(clicks)
    proxy.requests.clear()
    reader = open_file(*folder.iterdir())
    assert len(proxy.requests) <= 6
    assert sum(map(len, reader.batches(reader.columns))) == len(clicks)
    assert len(proxy.requests) < 20  # For 30 row groups of 5 columns.

    batches = reader.batches(reader.columns)
    next(batches)
    write(clicks[::-1])
    with pytest.raises(sl.InputError, match="changed or replaced"):
        list(batches)


@pytest.mark.parametrize("form", ["folder", "glob", "list"])
def test_many_files_are_found_in_few_round_trips(form, s3, proxy, folder):
    paths = [folder / f"day={day}/part-{part}.parquet" for day in range(12) for part in range(2)]
    files.map_paths(lambda path: put(s3, path.key, b"PAR1"), paths)
    in_flight, alone = [], []

    def note_overlap(request):
        in_flight.append(request)
        time.sleep(0.03)
        alone.append(len(in_flight) == 1)
        in_flight.remove(request)

    proxy.meddle = note_overlap
    given = {"folder": str(folder), "glob": f"{folder}/*/*.parquet", "list": list(map(str, paths))}[form]
    assert [file.path for file in discovery.find(given)] == paths
    assert sum(alone) < len(paths)
