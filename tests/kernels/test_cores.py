import pytest

from fastopt_kernels.cores import at_most_threads, cpu_quotas
from fastopt_kernels.cpu.threads import most_threads
from tests.support.scripts import run_script

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "5000 100000"}, [1]),
        ("2:cpuset:/\n1:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, []),
        # Docker names the host's path, but mounts only the container's own group.
        ("1:cpu,cpuacct:/docker/ab12", V1 | {"cpu/cpu.cfs_quota_us": "300000\n"}, [3]),
    ],
)
def test_quotas_are_found_in_both_versions_of_control_groups(tmp_path, membership, files, quotas):
    assert list(cpu_quotas(tmp_path)) == []
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": f"{membership}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path)) == quotas


def test_kernels_keep_to_the_quota_unless_they_are_given_a_count(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    script = """
        from fastopt_kernels import cores
        cores.cpu_quotas = lambda root: [1]
        from fastopt_kernels.cpu.threads import most_threads
        print(most_threads())
    """
    assert (run_script(script), run_script(script, NUMBA_NUM_THREADS="3")) == ("1", "3")


def test_a_workers_share_ends_with_its_block():
    usual = most_threads()
    with at_most_threads(1):
        assert most_threads() == 1
    assert most_threads() == usual
