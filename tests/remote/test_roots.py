"""A shard reads and writes only under the folders that it was started with."""

import pytest
from support import unit_table

import sparseloom as sl
from sparseloom.fs.files import locate
from sparseloom.remote.roots import Roots
from sparseloom.remote.shard import Shard
from sparseloom.store.store import backend_of

OUTSIDE = r"leads outside the folders that a shard may read and write.*--root"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def outside(tmp_path):
    """Another store's folder, whose name begins as the root's does."""
    table = unit_table(name="private")
    table.push([1], [[1]])
    table.store.save(tmp_path / "root-2")
    return tmp_path / "root-2"


@pytest.fixture
def store(shards, root):
    connected = sl.connect(shards.thread(Shard(roots=Roots([root])).answer))
    unit_table(store=connected).push([7], [[1]])
    return connected


def test_the_default_root_is_where_the_shard_was_started(shards, root, outside):
    store = sl.connect(shards.process(cwd=root).address, timeout=120)
    store.save(root / "saved")
    store.restore(root / "saved")
    with pytest.raises(sl.InputError, match=OUTSIDE):
        store.restore(outside)
    with pytest.raises(sl.InputError, match=OUTSIDE):
        store.save(outside.with_name("new"))
    assert not outside.with_name("new").exists()


def test_a_shard_started_at_the_top_of_the_disk_has_no_root(monkeypatch, root):
    monkeypatch.chdir("/")
    with pytest.raises(sl.InputError, match="it has none"):
        Roots.working_folder().check(root)


@pytest.mark.parametrize("linked", ["", "checkpoints", "checkpoints/*", "checkpoints/*/*.arrow"])
def test_a_link_does_not_lead_out(store, root, outside, linked):
    target = next(outside.glob(linked)) if linked else outside
    inside = root / "saved"
    outside.rename(inside)
    link = inside / target.relative_to(outside)
    link.rename(moved := root.with_name("moved"))
    link.symlink_to(moved)
    sl.Store().restore(inside)  # The checkpoint is whole.
    with pytest.raises(sl.InputError, match=OUTSIDE):
        store.restore(inside)
    assert list(store) == ["t"]


def test_the_shard_checks_paths_that_a_client_has_not_tidied(store, root, outside):
    checkpoint = next(outside.glob("checkpoints/*")).relative_to(root.parent)
    (draft := outside / "checkpoints" / "000002-00000000").mkdir()
    cluster = backend_of(store).cluster
    with pytest.raises(sl.InputError, match=OUTSIDE):
        cluster.broadcast("read_checkpoint", folder=f"{root}/../{checkpoint}")
    with pytest.raises(sl.InputError, match=OUTSIDE):
        cluster.broadcast("save", folder=f"{root}/../{draft.relative_to(root.parent)}", base=None)
    assert not list(draft.iterdir())


def test_a_replacement_restores_only_from_under_its_roots(shards, root, tmp_path):
    place = [Shard()]
    store = sl.connect([shards.thread(), shards.thread(lambda request: place[-1].answer(request))])
    store.save(tmp_path / "saved")
    place.append(Shard(roots=Roots([root])))
    with pytest.raises(sl.InputError, match=OUTSIDE):
        store.fingerprint()


def test_links_within_a_root_and_a_root_that_is_a_link_are_followed(shards, root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    store = sl.connect(shards.thread(Shard(roots=Roots([tmp_path / "alias"])).answer))
    store.save(root / "saved")
    (root / "saved" / "checkpoints" / "loop").symlink_to(root)
    store.restore(tmp_path / "alias" / "saved")
    assert list(store) == []


def test_a_remote_root_is_one_prefix_on_one_server():
    roots = Roots(["s3://models/team"])
    roots.check(locate("s3://models/team/run"))
    for path in ("s3://models/team2", "s3://models/team/../other", "s3://other/team", "hdfs://models/team", "/team"):
        with pytest.raises(sl.InputError, match=OUTSIDE):
            roots.check(locate(path))
    with pytest.raises(sl.InputError, match=OUTSIDE):
        roots.check(locate("s3://models/team/run?region=another"))
