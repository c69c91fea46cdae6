from pathlib import Path

import pytest
import torch

from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule, PooledEncoder, TripletTransformer, load_encoder
from lightning_ddpx.meds.vocabulary import describe_difference
from tests.meds.test_module import trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Mine(PooledEncoder):
    pass


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(scope="module")
def data(cohort):
    return MEDSDataModule(cohort)


def save(encoder, data, path):
    fitter = trainer(max_epochs=1, limit_val_batches=0)
    fitter.fit(MEDSContrastiveModule(encoder, data.vocabulary), datamodule=data)
    fitter.save_checkpoint(path)
    return path


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (PooledEncoder, {"width": 12, "decay_hours": 3}),
        (PooledEncoder, {"width": 12, "snapshots": 3}),
        (TripletTransformer, {"width": 12, "layers": 1, "heads": 3}),
    ],
)
def test_the_file_alone_gives_back_the_encoder_and_vocabulary(data, tmp_path, kind, arguments):
    trained = kind(len(data.vocabulary), **arguments)
    loaded, vocabulary = load_encoder(save(trained, data, tmp_path / "x.ckpt"))
    events = next(iter(data.val_dataloader()))["a"]
    torch.testing.assert_close(loaded(events), trained.eval()(events), rtol=0, atol=0)
    assert describe_difference(vocabulary, data.vocabulary) is None


def test_a_class_of_ones_own_must_be_passed(data, tmp_path):
    trained = Mine(len(data.vocabulary), width=4)
    path = save(trained, data, tmp_path / "x.ckpt")
    with pytest.raises(ValueError, match=r"test_checkpoint\.Mine, which is not built in"):
        load_encoder(path)
    loaded, _ = load_encoder(path, Mine(len(data.vocabulary), width=4))
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="do not fit"):
        load_encoder(path, Mine(len(data.vocabulary), width=5))


def test_a_pickled_call_is_refused_and_not_made(data, tmp_path):
    path = save(PooledEncoder(len(data.vocabulary), width=4), data, tmp_path / "x.ckpt")
    torch.save({**torch.load(path, weights_only=True), "extra": Touch(tmp_path / "called")}, path)
    with pytest.raises(ValueError, match="not a checkpoint of plain data"):
        load_encoder(path)
    assert not (tmp_path / "called").exists()
