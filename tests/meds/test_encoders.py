import math
import statistics
from functools import partial

import pytest
import torch

from lightning_ddpx.meds import EventBatch, MEDSDataModule, PooledEncoder, TripletTransformer, warmup_cosine

ENCODERS = {
    "pooled": PooledEncoder,
    "snapshots": partial(PooledEncoder, snapshots=5),
    "transformer": TripletTransformer,
}
each_encoder = pytest.mark.parametrize("kind", ENCODERS.values(), ids=ENCODERS)


@pytest.fixture(scope="module")
def data(cohort):
    torch.manual_seed(0)
    return MEDSDataModule(cohort)


def view(data, positions):
    return data.train_dataloader().dataset[[(0, position) for position in positions]]["a"]


@pytest.mark.parametrize("decay_hours", [6, None])
def test_the_bag_equals_a_linear_map_of_dense_summaries(data, decay_hours):
    encoder = PooledEncoder(len(data.vocabulary), width=8, decay_hours=decay_hours).double()
    events = view(data, range(6))
    dense = torch.zeros(6, len(data.vocabulary), 6, dtype=torch.float64)
    for i, codes in enumerate(events.code):
        hours, z = events.days_to_end[i].double() * 24, events.numeric_value[i].double()
        decay = decay_hours or statistics.median_high(hours[(codes != 0) & ~events.static_mask[i]].tolist()) / 2
        for code in set(codes.tolist()) - {0}:
            w, v = torch.exp(-hours[codes == code] / decay), z[codes == code]
            recent = [(w * v).sum() / (w.sum() + 1e-3), math.log(1 + w.sum()) / 2]
            dense[i, code] = torch.tensor([1, v.mean(), v.min(), v.max(), *recent], dtype=torch.float64)
    pooled = dense.flatten(1) @ encoder.table.weight + encoder.bias
    expected, actual = pooled + encoder.block(pooled), encoder(events)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
    gradients = [torch.autograd.grad(out.square().sum(), encoder.table.weight) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-12)


def test_snapshots_equal_a_linear_map_of_each_moments_last_values(data):
    encoder = PooledEncoder(len(data.vocabulary), width=16, decay_hours=5.01, snapshots=4).double()
    events = view(data, range(6))
    events.numeric_value_mask[:, ::3] = False
    dense = torch.zeros(4, 6, len(data.vocabulary), 2, dtype=torch.float64)
    for moment, hours in enumerate([15.03, 10.02, 5.01, 0]):
        for i, place in (events.code != 0).nonzero().tolist():
            if events.static_mask[i, place] or events.days_to_end[i, place] * 24 >= hours:
                dense[moment, i, events.code[i, place], 0] = 1
                if events.numeric_value_mask[i, place]:
                    dense[moment, i, events.code[i, place], 1] = events.numeric_value[i, place]
    mapped = (dense.flatten(2) @ encoder.timeline.table.weight + encoder.timeline.bias).relu()
    torch.testing.assert_close(
        encoder(events)[:, 8:], torch.cat([mapped[-1], mapped.amax(dim=0)], 1), rtol=0, atol=1e-12
    )


@each_encoder
@pytest.mark.parametrize("training", [True, False])
def test_a_subject_is_encoded_alike_whatever_its_company_and_padding(data, kind, training):
    encoder = kind(len(data.vocabulary), dropout=0).double().train(training)
    together = view(data, range(5))
    padded = EventBatch(**{name: torch.nn.functional.pad(field, (0, 9)) for name, field in vars(together).items()})
    with torch.set_grad_enabled(training):
        alone = torch.cat([encoder(view(data, [i])) for i in range(5)])
        torch.testing.assert_close(encoder(padded), alone, rtol=0, atol=1e-12)


@each_encoder
@pytest.mark.parametrize("field", ["code", "numeric_value", "days_to_end"])
def test_every_part_of_a_triplet_counts(data, kind, field):
    encoder, events = kind(len(data.vocabulary), dropout=0), view(data, [0])
    before = encoder(events)
    setattr(events, field, getattr(events, field).flip(1))
    assert (encoder(events) - before).abs().max() > 1e-4


@each_encoder
def test_an_empty_batch_gives_every_parameter_a_zero_gradient(data, kind):
    encoder = kind(len(data.vocabulary))
    output = encoder(view(data, []))
    assert output.shape == (0, encoder.width)
    output.sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in encoder.parameters())


@each_encoder
def test_a_row_of_padding_is_finite(data, kind):
    events = EventBatch(**{name: torch.zeros_like(field) for name, field in vars(view(data, [0])).items()})
    assert kind(len(data.vocabulary))(events).isfinite().all()


@each_encoder
@pytest.mark.parametrize("training", [True, False])
def test_bfloat16_autocast(data, kind, training):
    encoder, events = kind(len(data.vocabulary), dropout=0).train(training), view(data, range(4))
    with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16):
        mixed = encoder(events)
    torch.testing.assert_close(mixed.float(), encoder(events), rtol=0, atol=0.05)


@each_encoder
@pytest.mark.parametrize("bad", [{"width": 0}, {"dropout": 1.5}])
def test_bad_settings(kind, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kind(10, **bad)


def test_warmup_then_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2)
    scheduler, rates = warmup_cosine(optimizer, total_steps=12, warmup_fraction=0.25), []
    for _ in range(14):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.5, 1, 1.5, *(1 + math.cos(math.pi * i / 9) for i in range(10)), 0])
