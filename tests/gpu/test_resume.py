import pytest

from tests.resume.jobs import inexact_resumes
from tests.resume.test_same_ranks import shuffled


def resume_on_gpus(folder, **options):
    return inexact_resumes(folder, shuffled, slice(5, 14, 4), accelerator="cuda", **options)


@pytest.mark.parametrize("sharded", [False, True])
def test_dropout_on_the_device_resumes_exactly(gpus, tmp_path, sharded):
    assert gpus(2).run(resume_on_gpus, tmp_path, strategy={"shard_optimizer": sharded}) == [(3, [])] * 2
