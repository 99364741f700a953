"""Real GPT-2 weights go into FSDP2, train a step, are saved and exported, all in little memory."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import transformers

import ckptio
from ckptio._cli import main
from testkit.bench import memory_cap
from testkit.kill import fork_ranks, run_python
from testkit.marks import needs_fsdp

SLACK = 256 << 20
TOKENS = [[464, 3139, 286, 4881, 318]]


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.tensor(TOKENS)).logits


def fine_tune(rank, pretrained):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(pretrained))
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for part in *model.transformer.h, model:
        fully_shard(part, mesh=mesh)
    with memory_cap(sum(each.to_local().nbytes for each in model.parameters()) + SLACK * 3 // 4):
        ckptio.load_into(
            model,
            pretrained,
            rename=lambda name: None if name.endswith(".attn.bias") else f"transformer.{name}",
        )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    before = logits_of(model)
    model.train()(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    with ckptio.CheckpointManager("run", background=False) as manager:
        manager.save(1, {"model": model, "optimizer": optimizer})
    return before, logits_of(model)


def story(pretrained):
    (before, after), _ = fork_ranks(2, fine_tune, pretrained)
    with memory_cap(SLACK):
        assert main(["export", "run", "published", "--max-shard-size", "200MB"]) == 0
    shutil.copy(Path(pretrained, "config.json"), "published")
    assert len(list(Path("published").glob("*.safetensors"))) > 2
    assert not torch.equal(before, after)
    for folder, expected in (pretrained, before), ("published", after):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(logits_of(model), expected)
    print("equal logits")


@pytest.mark.slow
@needs_fsdp
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs /proc")
def test_pretrained_weights_go_in_and_come_out(tmp_path, monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache("openai-community/gpt2", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("GPT-2 is not in the cache; `nox -s models` downloads it")
    monkeypatch.chdir(tmp_path)
    assert "equal logits" in run_python(__file__, Path(weights).parent)
    for folder in "run", "published":
        shutil.rmtree(folder)


if __name__ == "__main__":
    story(sys.argv[1])
