import contextlib
import re
import sys

import pytest
import torch
from torch import nn

from lightning_ddpx import DistEmbedding
from tests.hosts import ip
from tests.oracles import assert_same
from tests.ranks import free_port
from tests.trainer.jobs import Regression, in_batches, train_alone
from tests.trainer.launch import Launch, assert_trained, slurm_tasks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    "strategy", ["ddpx", pytest.param("ddpx_spawn", marks=pytest.mark.full), "ddpx_fork", "ddpx_notebook"]
)
def test_each_name_trains_and_predicts_and_ends_quietly(tmp_path, strategy):
    with Launch(tmp_path, strategy=strategy, predict=True) as job:
        assert job.ends_within(120) == 0, job.output
        assert "backend=shm" in job.output and "TCPStore" not in job.output
    assert_trained(tmp_path, [0])
    weights, predictions = torch.load(tmp_path / "result 0")
    (model := Regression()).load_state_dict(weights)
    assert_same(predictions, model(torch.arange(5)))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_table_is_split_in_the_ranks_and_comes_back_whole(tmp_path, method):
    with Launch(tmp_path, strategy={"start_method": method, "shard_optimizer": True}, table=True, predict=True) as job:
        assert job.ends_within(120) == 0, job.output
        assert "backend=shm" in job.output and "TCPStore" not in job.output
    assert [(tmp_path / f"rows {rank}").read_text() for rank in range(2)] == ["4", "3"]
    model = Regression(0)
    model.table = nn.Embedding.from_pretrained(DistEmbedding(shape=(7, 1)).get_local_tensor(), freeze=False)
    model.forward = lambda rows: Regression.forward(model, rows) + model.table(rows % 7).squeeze(1)
    want = train_alone(model, in_batches(range(24), 12))
    assert_same(torch.load(tmp_path / "result 0"), (want, model(torch.arange(5))))


def test_torchrun(tmp_path):
    with Launch(tmp_path, python=[*TORCHRUN, f"--master-port={free_port()}"]) as job:
        assert job.ends_within(120) == 0, job.output
    assert_trained(tmp_path, [0, 1])


def test_slurm(tmp_path):
    with contextlib.ExitStack() as stack:
        assert [task.ends_within(120) for task in slurm_tasks(stack, tmp_path, 2)] == [0, 0]
    assert_trained(tmp_path, [0, 1])


def test_a_killed_rank_is_named_where_no_launcher_watches(tmp_path):
    with contextlib.ExitStack() as stack:
        *others, _ = slurm_tasks(stack, tmp_path, 3, faults={2: "die"}, strategy={"backend": "gloo"})
        for task in others:
            assert task.ends_within(120) != 0 and "rank 2 has exited" in task.output, task.output


# As on Debian, where a host's own name is loopback there. Nor has this machine's name any other address in a namespace.
MASTER_ADDRESSES = ["127.0.1.1", "10.77.0.1"]


def on_hosts(stack, hosts, folder, **settings):
    return [
        stack.enter_context(
            Launch(
                folder,
                host=name,
                python=[
                    *TORCHRUN,
                    "--nnodes=2",
                    f"--node-rank={number}",
                    f"--master-addr={MASTER_ADDRESSES[number]}",
                    "--master-port=29500",
                ],
                num_nodes=2,
                **settings,
            )
        )
        for number, name in enumerate(hosts)
    ]


def test_two_hosts_of_two_ranks_train_as_one_process(hosts, tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = on_hosts(stack, hosts, tmp_path)
        assert [job.ends_within(180) for job in jobs] == [0, 0], jobs[0].output
        assert "backend=gloo" in jobs[0].output
    assert_trained(tmp_path, range(4))


def under_lightnings_launcher(stack, hosts, folder, **variables):
    jobs = []
    for number, name in enumerate(hosts):
        place = {"NODE_RANK": str(number), "MASTER_ADDR": MASTER_ADDRESSES[number], "MASTER_PORT": "29500"}
        jobs.append(stack.enter_context(Launch(folder, name, environment=place | variables, num_nodes=2)))
    return jobs


def test_two_hosts_train_under_lightnings_launcher(hosts, tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = under_lightnings_launcher(stack, hosts, tmp_path)
        assert [job.ends_within(180) for job in jobs] == [0, 0], jobs[0].output
    assert_trained(tmp_path, range(4))


def test_hosts_that_cannot_connect_say_so_at_once(hosts, tmp_path):
    with contextlib.ExitStack() as stack:
        for number, job in enumerate(under_lightnings_launcher(stack, hosts, tmp_path, GLOO_SOCKET_IFNAME="lo")):
            assert job.ends_within(60) != 0
            assert re.search(rf"Rank ({2 * number}|{2 * number + 1}) cannot connect", job.output), job.output
            assert "rank 2, with GLOO_SOCKET_IFNAME=lo, was tried at 127.0.0.1" in job.output


def test_cutting_the_link_ends_both_hosts_jobs_at_the_timeout(hosts, tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = on_hosts(stack, hosts, tmp_path, strategy={"timeout": 8}, pause=0.05, max_epochs=10_000)
        jobs[1].pid(3)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        for job in jobs:
            assert job.ends_within(8 + 15) != 0 and "RankError" in job.output, job.output
        assert "No answer from rank 2 and rank 3" in jobs[0].output
