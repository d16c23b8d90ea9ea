"""The lines of docs/mamba.md."""

import pytest
import torch
from transformers import MambaConfig, MambaForCausalLM

from benchmarks.mamba import with_documented_scan
from helpers import Recorder, assert_near


@pytest.fixture
def model(tmp_path):
    MambaForCausalLM(MambaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2)).save_pretrained(tmp_path)
    return MambaForCausalLM.from_pretrained(tmp_path)


def test_training_gives_the_same_loss_and_gradients(model):
    tokens = torch.randint(50, (2, 37))

    def step():
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    for actual, expected in zip(with_documented_scan(step), step(), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_generation_goes_on_from_our_last_state(model, dtype, tolerance):
    prompt = torch.randint(50, (2, 37))

    def generate():
        options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 2, "max_new_tokens": 2}
        return torch.stack(model.to(dtype).generate(prompt, **options).logits)

    with Recorder() as recorder:
        ours = with_documented_scan(generate)
    assert len(recorder.calls) == 2  # Once for each layer.
    assert_near(ours, generate(), tolerance)
