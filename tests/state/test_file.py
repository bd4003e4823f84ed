import io
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import zipfile

import numpy as np
import pytest

import fastopt
from tests.support.optional import need

TREE = {
    "numbers": [0.1, float("inf"), float("nan"), 2**70, True, None],
    "names": {"naïve/../x": ("a", ()), 3: {}, ("layer", 0): []},
    "arrays": [np.arange(6, dtype="float32").reshape(2, 3).T, np.array(1.5), np.ones((0, 2), int)],
}


@pytest.fixture
def path(tmp_path):
    fastopt.save_state(tmp_path / "state", TREE)
    return tmp_path / "state"


def test_a_tree_comes_back_as_it_went_in_one_file(path):
    assert repr(fastopt.load_state(path)) == repr(TREE)
    assert list(path.parent.iterdir()) == [path]
    with np.load(path, allow_pickle=False) as archive:
        assert dict(archive)["fastopt_format"] == 1


def test_other_libraries_arrays_come_back_as_numpys(backend, path):
    tensor = need("torch").ones(2, requires_grad=True)
    fastopt.save_state(path, {"ours": backend.array([1.0]), "theirs": tensor})
    assert repr(fastopt.load_state(path)) == repr({"ours": np.ones(1), "theirs": np.ones(2, "f4")})


@pytest.mark.parametrize("value", [print, {1}, 1j, np.array([None])])
def test_what_would_need_pickle_is_refused_and_the_old_file_stays(path, value):
    with pytest.raises(TypeError, match=r"state\['a'\]\[0\] is a .* cannot be saved"):
        fastopt.save_state(path, {"a": [value]})
    assert repr(fastopt.load_state(path)) == repr(TREE)


def test_what_would_not_come_back_is_refused(path):
    with pytest.raises(TypeError, match="a key of state is an array"):
        fastopt.save_state(path, {need("torch").ones(1): 1})
    with pytest.raises(TypeError, match=r"state\['x'\] has dtype float8_e5m2"):
        fastopt.save_state(path, {"x": np.ones(1, need("ml_dtypes").float8_e5m2)})


def test_only_an_ordinary_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not an ordinary file"):
        fastopt.save_state(tmp_path / "pipe", TREE)
    assert (tmp_path / "pipe").is_fifo()


def test_saving_keeps_a_link_and_the_files_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    fastopt.save_state(link, {"new": 1})
    assert link.is_symlink()
    assert (fastopt.load_state(path), path.stat().st_mode & 0o777) == ({"new": 1}, 0o600)


def test_every_truncation_is_a_clear_error(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated, damaged or not a fastopt"):
            fastopt.load_state(path)


def test_a_flipped_bit_is_an_error_or_harmless(path):
    whole, refusals = path.read_bytes(), 0
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            assert repr(fastopt.load_state(path)) == repr(TREE)
        except ValueError as error:
            assert "truncated, damaged or not a fastopt" in str(error)
            refusals += 1
    assert refusals > len(whole) / 6


@pytest.mark.parametrize("damage", [(b"5000,)", b"1000,)"), (b"<f8", b"<f4"), (b"0,)", b"0,(")])
def test_a_damaged_header_of_a_long_array_is_an_error(path, damage):
    fastopt.save_state(path, {"x": np.ones(5000)})
    path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.raises(ValueError, match="truncated, damaged or not a fastopt"):
        fastopt.load_state(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.savez(file, x=1), "not a fastopt state file"),
        (lambda file: np.save(file, 1), "not a fastopt state file"),
        (lambda file: np.savez(file, fastopt_format=2), "format 2.*upgrade fastopt"),
    ],
)
def test_a_foreign_or_newer_file_is_a_clear_error(path, write, message):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=message):
        fastopt.load_state(path)


def npy(header, data=b""):
    """An entry whose header is this text, or claims this shape of bytes."""
    if isinstance(header, tuple):
        header = repr({"descr": "|u1", "fortran_order": False, "shape": header})
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data


def holding(*nodes):
    return json.dumps({"dict": [["x", {"list": nodes}]]}).encode()


def write_by_hand(path, tree, entry, compression=zipfile.ZIP_STORED, claimed=None):
    version = io.BytesIO()
    np.save(version, 1)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("fastopt_format.npy", version.getvalue())
        archive.writestr("tree.npy", npy((len(tree),), tree))
        archive.writestr("a0.npy", entry, compression)
        archive.getinfo("a0.npy").file_size = claimed or len(entry)


A0, ZEROS, TERABYTE = {"array": "a0"}, npy((10**5,), bytes(10**5)), npy((10**12,))


def test_a_file_that_follows_the_manual_opens(path):
    write_by_hand(path, holding(A0), ZEROS)
    assert fastopt.load_state(path)["x"][0].tobytes() == bytes(10**5)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ((holding(A0), TERABYTE), "size that its header says"),
        ((holding(A0), npy((0, 10**30))), ""),
        ((holding(A0), npy("-" * 9000 + "1")), ""),
        ((holding(A0), TERABYTE, zipfile.ZIP_STORED, 10**12 + len(TERABYTE)), "larger than the"),
        ((holding(*[A0] * 200), ZEROS), "larger than the file"),
        ((holding(A0), ZEROS, zipfile.ZIP_DEFLATED), "compressed"),
        ((b'{"list": [' * 10**4 + b"]}" * 10**4, ZEROS), "recursion"),
    ],
    ids=["shape", "empty", "deep header", "directory", "repeated", "compressed", "deep tree"],
)
def test_sizes_that_the_file_cannot_hold_are_refused_without_the_memory(path, contents, cause):
    write_by_hand(path, *contents)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"damaged or not a fastopt state file .*{cause}"):
            fastopt.load_state(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_new_file_gets_the_usual_permissions(path):
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_a_process_killed_while_it_saves_leaves_the_old_file_whole_and_private(path):
    path.chmod(0o600)
    script = (
        "import fastopt, numpy, sys; fastopt.save_state(sys.argv[1], {'x': numpy.zeros(10**8)})"
    )
    with subprocess.Popen([sys.executable, "-c", script, path]) as saver:
        while saver.poll() is None and sum(f.stat().st_size for f in path.parent.iterdir()) < 10**6:
            time.sleep(0.001)
        saver.kill()
    assert saver.returncode == -signal.SIGKILL
    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600, 0o600]
    assert repr(fastopt.load_state(path)) == repr(TREE)
