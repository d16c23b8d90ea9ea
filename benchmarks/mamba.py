"""transformers' Mamba on a CPU, with its own scan and with the lines of docs/mamba.md: `python -m benchmarks.mamba`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import MambaConfig, MambaModel
from transformers.models.mamba import modeling_mamba

from benchmarks.harness import DOCS, report, require_agreement, time_side_by_side


def with_documented_scan(work: Callable[[], Any]) -> Any:
    (lines,) = re.findall(r"```python\n(.*?)```", (DOCS / "mamba.md").read_text(), re.DOTALL)
    with patch.object(modeling_mamba, "mamba_selective_scan"):  # Puts the stock one back afterwards.
        exec(lines, {})
        return work()


@torch.no_grad()
def read(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens).last_hidden_state


def main() -> None:
    one_layer, model = (MambaModel(MambaConfig.from_dict({"num_hidden_layers": depth})).eval() for depth in (1, 24))
    rows = []
    for length in (128, 1024):
        tokens = torch.randint(model.config.vocab_size, (1, length))
        check = partial(read, one_layer, tokens)  # 24 untrained layers magnify float32's rounding a few hundredfold.
        require_agreement("transformers' scan", check(), with_documented_scan(check), 1e-5)
        stock = partial(read, model, tokens)
        ours = partial(with_documented_scan, stock)
        before, after = (timing.median for timing in time_side_by_side({"stock": stock, "ours": ours}, "cpu").values())
        rows.append({"tokens": length, "its own scan ms": before, "selective_scan ms": after, "gain": before / after})
    report("mamba.md", "mamba", "cpu", rows)


if __name__ == "__main__":
    main()
