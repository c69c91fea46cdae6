"""A `DistEmbedding` on the GPU, and in host memory beside a model on the GPU."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddpx import DistEmbedding, DistributedDataParallel, functional
from lightning_ddpx.comm.groups import find_team
from tests.gpu.devices import Through, gpu, host_waits, on_cpu
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.test_functional import Device
from tests.trainer.jobs import Regression, X, deal, own, steps_of, train_alone, trainer


def look_up(device):
    table = nn.Sequential(DistEmbedding(randn(9, 4), device=gpu() if device == "cuda" else device)).to(gpu())
    rows = table(torch.tensor([8, rank()], device=gpu()))
    rows.sum().backward()
    return rows.device.type, table[0].weight.grad.device.type, rows.detach().cpu()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("group", ["gloo", "nccl"])
def test_a_table_stays_where_it_was_put(gpus, group, device):
    for number, (result, stored, rows) in enumerate(gpus(2, group).run(look_up, device)):
        assert (result, stored) == ("cuda", device) and torch.equal(rows, randn(9, 4)[[8, number]])


IDS = torch.tensor([[[8, 3, 3], [0, 7, 8]], [[3, 1, 2], [2, 2, 6]]])


def count_waits(device, options):
    table, ids = DistEmbedding(randn(9, 4), device=gpu() if device == "cuda" else device, **options), IDS[rank()].cuda()
    table(ids)
    with host_waits() as forward:
        rows = table(ids)
    with host_waits() as backward:
        rows.square().sum().backward()
    table.load_from_local_tensor(table.weight.grad)
    return forward, backward, table.state_dict()["weight"]


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"round_robin_size": 2, "padding_idx": 2}])
@pytest.mark.parametrize(("device", "in_backward"), [("cuda", 0), ("cpu", 1)])
def test_a_lookup_makes_the_host_wait_once(gpus, device, in_backward, options):
    plain = nn.Embedding.from_pretrained(randn(9, 4), freeze=False, padding_idx=options.get("padding_idx"))
    (plain(IDS).square().sum() / 2).backward()
    for forward, backward, gradient in gpus(2).run(count_waits, device, options):
        assert (len(forward), len(backward)) == (1, in_backward), (forward, backward)
        assert_same(gradient, plain.weight.grad)


def pageable_copies_of_a_lookup():
    from tests.simulator.cuda import pageable_copies

    table, ids = DistEmbedding(randn(9, 4)), IDS[rank()].cuda()
    assert pageable_copies
    pageable_copies.clear()
    table(ids).square().sum().backward()
    return pageable_copies


def test_a_host_tables_rows_travel_through_pinned_memory(simulated_gpus):
    assert simulated_gpus(2).run(pageable_copies_of_a_lookup) == [[], []]


class Towers(nn.Module):
    """Its towers' backward passes do not depend on each other, so two threads could run them side by side."""

    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.text, self.threads = table, nn.Linear(4, 4), set()
        self.image = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(4, 4), nn.BatchNorm1d(4))))

    def forward(self, x, ids):
        words = Through.apply(self.table(ids), self.note_thread).to(x.device)
        return (Through.apply(self.image(x), self.note_thread) * self.text(words)).square().mean()

    def note_thread(self, gradient):
        self.threads.add(threading.get_ident())
        return gradient


def train_towers(ids_device):
    with contextlib.closing(functional.to(Towers(DistEmbedding(randn(9, 4))), gpu().index, device="cuda")) as wrapper:
        for _ in range(5):
            wrapper(X[3 * rank() :][:3].cuda(), IDS[rank(), 0].to(ids_device)).backward()
    found = gradients(wrapper.module)
    return found.pop("table.weight"), found, len(wrapper.module.threads)


@pytest.mark.parametrize("ids_device", ["cpu", "cuda"])
def test_a_host_tables_backward_takes_its_turn_with_the_gpus_collectives(gpus, ids_device):
    model = Towers(nn.Embedding.from_pretrained(randn(9, 4), freeze=False))
    (5 * model(X[:6], IDS[:, 0].flatten())).backward()
    want = gradients(model)
    tables, others, threads = zip(*gpus(2).run(train_towers, ids_device), strict=True)
    assert_same((torch.cat(tables), others), (want.pop("table.weight"), (want, want)))
    assert threads == (1, 1)


class WithTable(Regression):
    def __init__(self, table, optimizer=torch.optim.AdamW, **options):
        super().__init__(seed=0)
        self.table, self.make_optimizer = table, lambda: optimizer(self.parameters(), 0.01, **options)

    def forward(self, rows):
        return self.head(self.body(X.to(self.head.weight)[rows] + self.table(rows % 9))).squeeze(1)

    def configure_optimizers(self):
        return self.make_optimizer()


def send_host_rows(backend):
    table, ids = DistEmbedding(randn(9, 4), backend=backend, cache_policy=4), IDS[rank()].to(gpu())
    before = find_team().progress().torch_calls
    table[[rank()]] = torch.ones(1, 4)
    with torch.no_grad():
        rows = [table(ids).cpu() for _ in range(2)]
    return rows, table.get_local_tensor(host_view=True).is_cpu, find_team().progress().torch_calls > before


@pytest.mark.parametrize("backend", ["nccl", None])
def test_a_host_tables_rows_travel_over_nccl_only_on_request(gpus, backend):
    whole = torch.cat([torch.ones(2, 4, dtype=torch.float64), randn(9, 4)[2:]])
    want = [([whole[ids]] * 2, True, backend == "nccl") for ids in IDS]
    assert_same(gpus(2).run(send_host_rows, backend), want)


def fit_over_nccl(hands):
    trainer(accelerator="cuda").fit(model := WithTable(DistEmbedding(randn(9, 4), backend="nccl")), own(hands))
    return on_cpu(model.state_dict())


def test_a_host_table_trains_over_nccl_on_uneven_data(gpus, float64):
    model, hands = WithTable(nn.Embedding.from_pretrained(randn(9, 4), freeze=False)), deal((3, 1))
    want = train_alone(model, steps_of(hands), optimizer=model.configure_optimizers())
    assert_same(gpus(2).run(fit_over_nccl, hands), [want] * 2)


def ask_for_a_host_view():
    with pytest.raises(ValueError, match="needs a table in host memory"):
        DistEmbedding(randn(9, 4), device=gpu()).get_local_tensor(host_view=True)


def test_a_table_on_the_gpu_has_no_host_view(gpus):
    gpus(2).run(ask_for_a_host_view)


def move_as_ddpw_does(device):
    (layer := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    (optimiser := torch.optim.Adam(layer.parameters())).step()
    with contextlib.closing(functional.to(layer, gpu().index, device=device)):
        functional.optimiser_to(optimiser, device)
    return {layer.weight.device, *(state["exp_avg"].device for state in optimiser.state.values())} == {gpu()}


@pytest.mark.parametrize("device", [Device.GPU, Device.SLURM, "gpu"])
def test_ddpws_gpu_is_this_ranks(gpus, device):
    assert all(gpus(2).run(move_as_ddpw_does, device))


def fit_scaled(device, is_fused):
    torch.set_default_dtype(torch.float32)
    table = DistEmbedding(randn(9, 4).float(), device=gpu() if device == "cuda" else device)
    model = WithTable(table, fused=is_fused)
    job = trainer(accelerator="cuda", precision="16-mixed", max_epochs=4)
    job.fit(model, own(deal((3, 3))))
    return on_cpu(model.state_dict()), job.precision_plugin.scaler.get_scale()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_host_table_is_unscaled_as_one_on_the_gpu_is(gpus, size, is_fused):
    on_host, on_gpu = (gpus(size).run(fit_scaled, device, is_fused) for device in ("cpu", "cuda"))
    assert_same(on_host, on_gpu, 1e-6)
    assert not torch.allclose(on_host[0][0]["table.weight"], randn(9, 4).float(), atol=1e-4)


def step_scaled_by_hand():
    table, scaler = DistEmbedding(randn(9, 4).float()), torch.amp.GradScaler()
    scaler.scale(table(torch.arange(9, device="cuda")).sum()).backward()
    scaler.step(torch.optim.SGD(table.parameters(), 0.5))
    return table.get_local_tensor()


def test_a_scaler_in_a_loop_of_ones_own_unscales_a_host_table_too(gpus):
    assert_same(gpus(1).run(step_scaled_by_hand), [randn(9, 4).float() - 0.5], 1e-6)


class RefusingTables(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_cuda and result.shape in ((450, 4), (900, 4)))
        return result


def resume(path, optimizer):
    first = trainer(accelerator="cuda", max_epochs=1)
    with RefusingTables():
        first.fit(WithTable(DistEmbedding(randn(900, 4)), optimizer), own(deal((2, 2))))
        first.save_checkpoint(path)
        model = WithTable(DistEmbedding(randn(900, 4, seed=1)), optimizer)
        trainer(accelerator="cuda").fit(model, own(deal((2, 2))), ckpt_path=path)
    return model.state_dict()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])  # the second makes its state at once
def test_a_host_tables_optimizer_state_never_goes_to_the_gpu(gpus, tmp_path, optimizer):
    model = WithTable(nn.Embedding.from_pretrained(randn(900, 4), freeze=False), optimizer)
    want = train_alone(model, steps_of(deal((2, 2))), optimizer=model.configure_optimizers())
    assert_same(gpus(2).run(resume, tmp_path / "one.ckpt", optimizer), [want] * 2)


def train_on_two_devices():
    layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4).cuda()])
    with contextlib.closing(DistributedDataParallel(layers)):
        return torch.autograd.is_multithreading_enabled()


def test_parameters_on_two_devices_get_their_gradients_in_one_thread(gpus):
    assert gpus(2).run(train_on_two_devices) == [False, False]


class HostIds(WithTable):
    def forward(self, rows):
        hidden = self.table(rows.cpu() % 9).to(self.device)
        self.has_threads = torch.autograd.is_multithreading_enabled()
        return self.head(self.body(hidden)).squeeze(1)


def fit_with_host_ids():
    trainer(accelerator="cuda").fit(model := HostIds(DistEmbedding(randn(9, 4))), own(deal((1, 1))))
    return model.has_threads, torch.autograd.is_multithreading_enabled()


def test_a_trainer_gives_autograd_its_threads_back(gpus):
    assert gpus(2).run(fit_with_host_ids) == [(False, True)] * 2
