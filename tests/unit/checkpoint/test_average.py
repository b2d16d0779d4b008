"""--average gives the mean of the weights that the same checkpoints give one by one."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import keys
from tests.unit.checkpoint.helpers import checkpoints, flip, run
from torchtitan_like.errors import UserError
from torchtitan_like.tools import export_hf
from torchtitan_like.tools.generate import load_model
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow


def weights(path, average=1):
    return load_model(open_trained(path, average=average), torch.device("cpu")).state_dict()


def assert_is_the_mean(found, each):
    assert found.keys() == each[0].keys()
    for name, value in found.items():
        mean = torch.stack([one[name].double() for one in each]).mean(dim=0)
        torch.testing.assert_close(value.double(), mean, rtol=2e-7, atol=1e-7)
    assert any(not torch.allclose(value, each[-1][name]) for name, value in found.items())


def test_the_mean_is_of_the_given_checkpoint_and_those_before_it(saved):
    each = [weights(checkpoints(saved) / f"step-{step}") for step in (2, 4, 6)]
    assert_is_the_mean(weights(saved["job.dump_folder"], average=3), each)
    assert_is_the_mean(weights(checkpoints(saved), average=2), each[1:])
    assert_is_the_mean(weights(checkpoints(saved) / "step-4", average=2), each[:2])


def test_an_export_has_the_mean_of_the_checkpoints_exports(saved, tmp_path):
    def exported(step, *options):
        folder = tmp_path / f"export-{step}-{len(options)}"
        export_hf.main([str(checkpoints(saved) / f"step-{step}"), str(folder), *options])
        return load_file(folder / "model.safetensors")

    assert_is_the_mean(exported(6, "--average", "2"), [exported(4), exported(6)])
    with pytest.raises(UserError, match="is a Hugging Face model"):
        open_trained(tmp_path / "export-6-0", average=2)


def test_what_cannot_be_averaged_is_refused(saved):
    folder = checkpoints(saved)
    for average, message in {0: "from 1", 4: "has only 3 checkpoint"}.items():
        with pytest.raises(UserError, match=message):
            open_trained(folder, average=average)
    shutil.copytree(folder / "step-6", folder / "copy")  # its neighbours may be another run's
    with pytest.raises(UserError, match="has only 1 checkpoint"):
        open_trained(folder / "copy", average=2)
    run(saved, training__steps=8, model__rope_theta=99.0, checkpoint__allow_model_change=True)
    with pytest.raises(UserError, match="step-6 has another model"):
        open_trained(folder, average=2)
    flip(next((folder / "step-2").glob("weights-*")))
    with pytest.raises(UserError, match="checksum"):
        open_trained(folder / "step-4", average=2)


def test_a_lora_runs_mean_is_that_of_its_merged_weights(job, finished):
    adapters = keys(lora__rank=2, optimizer__lr=0.05, checkpoint__initial_load_path=finished[0])
    scale = run(job | adapters).config.lora.scale
    each = [weights(checkpoints(job) / f"step-{step}") for step in (2, 4, 6)]
    for own in each:
        for layer in [name.removesuffix("lora_a") for name in own if name.endswith("lora_a")]:
            own[f"{layer}weight"] += scale * own.pop(f"{layer}lora_b") @ own.pop(f"{layer}lora_a")
    assert_is_the_mean(mean := weights(checkpoints(job), average=3), each)
    assert mean["norm.weight"].equal(finished[1]["norm.weight"])
    # The product of the adapters' means would have the adapters' rank.
    name = "layers.0.attention.wq.weight"
    assert torch.linalg.matrix_rank(mean[name] - finished[1][name], atol=1e-5) > 2
