import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_ddpx import DistEmbedding, DistributedDataParallel
from lightning_ddpx.comm.groups import connect
from lightning_ddpx.sync.heap import return_freed_memory
from tests.oracles import assert_same, randn
from tests.ranks import rank

pytestmark = pytest.mark.usefixtures("float64")
TABLE = randn(11, 3)
IDS = [torch.tensor([[3, 10, 3], [0, 7, 2]]), torch.empty(0, 4, dtype=torch.long), torch.tensor(7, dtype=torch.int16)]
LAYOUTS = [{}, {"partition_book": [2, 0, 9]}, {"round_robin_size": 2}]


def own_rows(layout, number):
    if "round_robin_size" in layout:
        return [row for row in range(11) if row // 2 % 3 == number]
    return torch.arange(11).split(layout.get("partition_book", [4, 4, 3]))[number].tolist()


def look_up(backend, layout, source, sparse, ids=None):
    table = DistEmbedding(source, backend=backend, padding_idx=-9, sparse=sparse, **layout)
    found = [table[one] for one in ids or [IDS[rank()]]]
    sum(rows.sin().sum() for rows in found).backward()
    assert table.weight.grad.is_sparse == sparse
    return [rows.detach() for rows in found], table.weight.grad.to_dense(), table.get_local_tensor(), table.state_dict()


@pytest.mark.rotate
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("source", [TABLE, TABLE[:, 0]], ids=["2-d", "1-d"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_and_gradients_are_those_of_nn_embedding(ranks, backend, layout, source, sparse):
    plain = nn.Embedding.from_pretrained(source.reshape(11, -1), freeze=False, padding_idx=2)
    want = [plain(ids.long()).view((*ids.shape, *source.shape[1:])) for ids in IDS]
    sum(rows.sin().sum() for rows in want).backward()
    gradient = plain.weight.grad.view(source.shape)
    assert_same(look_up("auto", layout, source, sparse, IDS), (want, gradient, source, {"weight": source}))
    for number, got in enumerate(ranks(3).run(look_up, backend, layout, source, sparse)):
        mine = own_rows(layout, number)
        assert_same(got, ([want[number]], gradient[mine] / 3, source[mine], {"weight": source}))


def bytes_for(ids):
    meter, table = connect().meter, DistEmbedding(randn(1000, 64))
    before = meter.sent_bytes
    table(ids)
    return meter.sent_bytes - before


def test_each_distinct_id_travels_once(ranks):
    assert ranks(2).run(bytes_for, torch.tensor([1, 999] * 500)) == [8 + 64 * 8] * 2


def look_up_many(backend):
    table = DistEmbedding(randn(30_000, 40), backend=backend, round_robin_size=7)
    ids = torch.randint(30_000, (20_000 * rank(),))
    return torch.equal(table(ids), randn(30_000, 40)[ids])


def test_lookups_larger_than_the_staging_area(ranks, backend):
    assert all(ranks(3).run(look_up_many, backend))


def draw(layout):
    torch.manual_seed(rank())
    table = DistEmbedding(shape=(3000, 64), padding_idx=5, **layout)
    return table.state_dict()["weight"], table.partition_book, table.get_local_offset()


def test_random_values_do_not_depend_on_the_ranks(ranks):
    whole, book, _ = draw({})
    assert book == [3000] and not whole[5].any() and whole.std() == pytest.approx(1, abs=0.01)
    assert len(whole.unique(dim=0)) == 3000
    assert_same(ranks(2).run(draw, {}), [(whole, [1500, 1500], 0), (whole, [1500, 1500], 1500)], 0)
    assert_same(ranks(3).run(draw, {"round_robin_size": 700})[2], (whole, [1400, 900, 700], 1400), 0)


def test_a_table_built_before_the_group_reads_nothing_until_it_must():
    table = pickle.loads(pickle.dumps(DistEmbedding(shape=(10**12, 128)).requires_grad_(False).half()))
    assert (table.shape, table.dim, table.dtype, table.device.type) == ((10**12, 128), 2, torch.float16, "cpu")
    small = DistEmbedding(shape=(4, 2))
    nn.init.constant_(small.weight, 3)
    assert small[[1]].tolist() == [[3, 3]] and small.to("meta").weight.is_cpu


@pytest.fixture
def files(tmp_path):
    torch.save(TABLE[:4].clone(), tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.asfortranarray(TABLE[4:9].numpy()))
    TABLE[9:].numpy().tofile(tmp_path / "c.bin")
    return tmp_path


def read(*args, **options):
    return DistEmbedding.from_file(*args, **options).state_dict()["weight"]


def test_files_are_joined_by_rows(ranks, files):
    names = [files / "a.pt", str(files / "b.npy"), files / "c.bin"]
    assert_same(ranks(3).run(read, names, shape=(11, 3), dtype=torch.float64, round_robin_size=2), [TABLE] * 3, 0)
    assert_same([read(names[0]), read(names[:2])], [TABLE[:4], TABLE[:9]], 0)


def resident_growth(path):
    def resident():
        return_freed_memory()  # how much glibc keeps depends on the tests before
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    DistEmbedding(shape=(4, 2))
    before, table = resident(), DistEmbedding(path)
    return resident() - before, table.get_local_tensor().nbytes


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_a_rank_keeps_only_its_rows_of_a_file(ranks, tmp_path):
    np.save(tmp_path / "large.npy", np.ones((120_000, 256), np.float32))
    assert all(growth < 1.3 * own for growth, own in ranks(3).run(resident_growth, tmp_path / "large.npy"))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file's pickle was run",)


def test_bad_files_and_options_are_refused_with_their_numbers(files):
    for name in ("a.pt", "b.npy", "c.bin"):
        (files / f"cut {name}").write_bytes((files / name).read_bytes()[:-10])
    torch.save(Trap(), files / "trap.pt")
    np.save(files / "trap.npy", np.array([Trap()]))
    raw = {"shape": (2, 3), "dtype": torch.float64}
    for options, words in [
        ({"src": files / "cut a.pt"}, "cut a.pt .* truncated"),
        ({"src": files / "cut b.npy"}, "cut b.npy .* truncated"),
        ({"src": files / "cut c.bin"} | raw, "38 bytes.* 24 bytes"),
        ({"src": [files / "c.bin"] * 2} | raw, "needs 2 rows, but there are 4"),
        ({"src": files / "c.bin"}, "needs shape and dtype"),
        ({"src": files / "trap.pt"}, "plain array"),
        ({"src": files / "trap.npy"}, "plain array"),
        ({"src": files / "a.pt", "dtype": torch.float32}, "float64, but torch.float32"),
        ({"src": TABLE, "shape": (11, 4)}, r"\(11, 3\), but \(11, 4\)"),
        ({"shape": (2, 3, 4)}, "one or two dimensions"),
        ({}, "src or shape"),
        ({"src": TABLE, "partition_book": [5, 5]}, "10 rows, but the table has 11"),
        ({"src": TABLE, "partition_book": [5, 6], "round_robin_size": 2}, "Give one"),
        ({"src": TABLE, "padding_idx": 11}, "padding_idx=11"),
        ({"src": TABLE, "cache_policy": "lru"}, "cache_policy"),
        ({"src": TABLE, "backend": "mpi"}, "backend must be one of"),
        *(({"src": TABLE, "backend": name}, f"{name}.*Use backend='auto'") for name in ("vmm", "nvshmem", "chunked")),
        ({"src": TABLE, "gather_sms": 0}, "gather_sms must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            DistEmbedding(**options)


def use_cugraphs_arguments(options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = DistEmbedding.from_tensor(TABLE, **options)
    table.get_local_tensor(host_view=True).mul_(2)
    return table[[10 - rank(), rank()]].detach(), [str(one.message) for one in caught]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"device": None, "backend": None, "gather_sms": None}, None),
        ({"gather_sms": 8}, "gather_sms=8 has no effect"),
        ({"backend": "nccl", "gather_sms": -1}, "travel as with backend='auto'"),
    ],
)
def test_cugraphs_arguments_give_the_same_rows_and_say_what_has_no_effect(ranks, options, warning):
    for number, (rows, said) in enumerate(ranks(2).run(use_cugraphs_arguments, options)):
        assert torch.equal(rows, 2 * TABLE[[10 - number, number]])
        assert [warning in message for message in said] == [True] if warning else not said
    assert torch.equal(use_cugraphs_arguments(options)[0], 2 * TABLE[[10, 0]])


def name_a_backend_badly():
    DistEmbedding(TABLE, backend="vmm" if rank() else None)


def test_a_backend_of_cugraphs_on_one_rank_is_refused_on_all(ranks):
    assert all("on rank 1: backend='vmm'" in message for message in ranks(2).errors(name_a_backend_badly))


def write(layout):
    table = DistEmbedding(TABLE, **layout)
    ids = [torch.tensor([5, 1, 5]), torch.tensor([9, 1]), torch.tensor([], dtype=torch.long)][rank()]
    table[ids] = (10.0 * rank() + torch.arange(len(ids)))[:, None].expand(-1, 3)
    written = table.state_dict()["weight"]
    table.load_from_global_tensor(2 * TABLE)
    doubled = table[torch.arange(11)].detach()
    table.load_from_local_tensor(torch.full_like(table.get_local_tensor(), rank()))
    return written, doubled, table[own_rows(layout, 2)].unique().tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_row_on_the_highest_rank_is_the_one_written(ranks, layout):
    want = TABLE.clone()
    want[5], want[1], want[9] = 2, 11, 10
    assert_same(ranks(3).run(write, layout), [(want, 2 * TABLE, [2.0])] * 3, 0)


def err_on_one_rank(folder):
    table, bad, messages = DistEmbedding(TABLE), rank() == 1, []
    for call in (
        lambda: table[[11 if bad else 0]],
        lambda: table(torch.tensor([0.5 if bad else 0])),
        lambda: table.__setitem__([-1 if bad else 0], torch.ones(1, 3)),
        lambda: table.__setitem__([0], torch.ones(1, 2 if bad else 3)),
        lambda: table.load_from_global_tensor(TABLE.float() if bad else 0 * TABLE),
        lambda: table.load_from_local_tensor(torch.ones(6, 3)),
        lambda: DistEmbedding(folder / ("missing.pt" if bad else "a.pt")),
        lambda: DistEmbedding(shape=(5 + bad, 2)),
        lambda: DistEmbedding(TABLE, partition_book=[1, 1, 9]),
    ):
        with pytest.raises((ValueError, TypeError, IndexError, FileNotFoundError)) as raised:
            call()
        messages.append(str(raised.value))
    return messages, table.state_dict()["weight"]


def test_bad_input_on_one_rank_raises_on_all_and_changes_no_row(ranks, files):
    words = ["1: id 11", "integers", "id -1", "(1, 2)", "float32", "(5, 3)", "missing.pt", "(6, 2)", "3 entries"]
    for messages, rows in ranks(2).run(err_on_one_rank, files):
        assert all(word in message for word, message in zip(words, messages, strict=True)), messages
        assert torch.equal(rows, TABLE)


def use_the_cache(backend):
    table, whole = DistEmbedding(randn(40, 3), backend=backend, cache_policy=6).requires_grad_(False), randn(40, 3)
    alias, generator, rates = table.weight.data.numpy(), torch.Generator().manual_seed(rank()), []
    hot = torch.tensor([3, 4, 23, 24])
    for step in range(30):
        if step >= 10 and step % 3 == 0:  # a change that nothing announces
            alias[3] *= -1
            whole[[3, 23]] *= -1
        ids = hot if step < 10 else torch.cat([hot, torch.randint(40, (step,), generator=generator)])
        with torch.inference_mode(step % 2 == 0):
            assert torch.equal(table(ids), whole[ids])
        rates.append(table.cache_hit_rate)
    return rates[0], rates[9], rates[-1], len(table._shard.cache._rows)


def test_the_cache_is_bounded_hits_and_is_never_stale(ranks, backend):
    for first, warm, last, size in ranks(2).run(use_the_cache, backend):
        assert (first, warm, size) == (0, 0.9, 6) and 0.1 < last < 0.9


def copy_and_change():
    table = DistEmbedding(TABLE)
    other = copy.deepcopy(table)
    other.load_state_dict({"weight": -TABLE})
    return table[torch.arange(11)].detach(), other[torch.arange(11)].detach()


def test_a_copy_is_another_table(ranks):
    assert_same(ranks(2).run(copy_and_change), [(TABLE, -TABLE)] * 2, 0)


def misuse(how):
    model = nn.Sequential(DistEmbedding(shape=(4, 2)), nn.Linear(2, 2))
    if how == "tied":
        model[1].weight = model[0].weight
        DistributedDataParallel(model)
    wrapper = nn.parallel.DistributedDataParallel(model)
    wrapper(torch.arange(2))


@pytest.mark.parametrize(("how", "words"), [("tied", "1.weight is tied to 0"), ("torch", "not under torch's DDP")])
def test_uses_that_would_be_silently_wrong_raise(ranks, how, words):
    assert all(words in message for message in ranks(2).errors(misuse, how))
