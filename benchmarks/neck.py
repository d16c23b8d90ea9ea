"""WeaveFace's neck beside the authors' way of running it and a convolutional BiFPN; then other widths and sizes."""

from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.harness import (
    DEFAULT_DEVICE,
    Work,
    report,
    time_side_by_side,
)
from benchmarks.models import (
    TRAINING_SIZE,
    VGA,
    compare,
    cost_of_training,
    inference_beside_baselines,
    time_first_call,
    training_batch,
    training_beside_baselines,
    training_step,
)
from weave_fusion import WeaveBiFPN

INPUTS = 16
SHAPES = [
    *((64, 2, size) for size in ((320, 320), VGA, (803, 1333), (1024, 1024), (2048, 2048))),
    *((64, scans, VGA) for scans in (1, 4)),
    *((width, 2, VGA) for width in (88, 160, 256)),
]
FIRST_CALL = """
import weave_fusion
model = weave_fusion.WeaveBiFPN([16] * 3)
inputs = [torch.ones(1, 16, 60 >> level, 80 >> level, device=device) for level in range(3)]
"""


def pyramid(batch: int, size: tuple[int, int], device: str) -> list[Tensor]:
    shapes = [(batch, -(-size[0] // stride), -(-size[1] // stride), INPUTS) for stride in (8, 16, 32)]
    return [torch.randn(shape, device=device).permute(0, 3, 1, 2) for shape in shapes]


def convolutional(width: int, size: tuple[int, int], maps: list[Tensor]) -> dict[str, tuple[nn.Module, list[Tensor]]]:
    layouts = {"effdet BiFPN": torch.contiguous_format, "effdet BiFPN, channels-last": torch.channels_last}
    return {
        name: (
            peers.effdet_bifpn(INPUTS, width, size).to(maps[0].device, memory_format=layout),  # type: ignore[call-overload]
            [x.contiguous(memory_format=layout) for x in maps],
        )
        for name, layout in layouts.items()
    }


def convolutional_inference(width: int, size: tuple[int, int], maps: list[Tensor]) -> dict[str, Work]:
    return {name: partial(model.eval(), inputs) for name, (model, inputs) in convolutional(width, size, maps).items()}


def our_neck(device: str, fusion: str = "weave") -> WeaveBiFPN:
    return WeaveBiFPN([INPUTS] * 3, fusion=fusion, device=device)


@torch.no_grad()
def inference(device: str) -> list[dict[str, Any]]:
    maps = pyramid(1, VGA, device)
    work = inference_beside_baselines(our_neck(device), maps, device)
    work["weave2"] = partial(our_neck(device, "weave2").eval(), maps)
    return compare(work | convolutional_inference(64, VGA, maps), device)


def _training_steps(device: str) -> dict[str, Work]:
    maps = pyramid(training_batch(device), TRAINING_SIZE, device)
    others = {name: training_step(*pair) for name, pair in convolutional(64, TRAINING_SIZE, maps).items()}
    work = training_beside_baselines(our_neck(device), maps, device)
    return work | {"weave2": training_step(our_neck(device, "weave2"), maps)} | others


def training(device: str) -> list[dict[str, Any]]:
    return compare(_training_steps(device), device, 4.0)


def training_bfloat16(device: str) -> list[dict[str, Any]]:
    """Autocast's cache would hide the weights' casts, and cannot be captured."""
    autocast = torch.autocast(device, torch.bfloat16, cache_enabled=False)
    return compare({name: autocast(step) for name, step in _training_steps(device).items()}, device, 4.0)


def training_cost(device: str) -> list[dict[str, Any]]:
    step = training_step(our_neck(device), pyramid(training_batch(device), TRAINING_SIZE, device))
    return cost_of_training(partial(our_neck(device).eval(), pyramid(1, VGA, device)), step, device)


@torch.no_grad()
def shapes(device: str) -> list[dict[str, Any]]:
    rows = []
    for width, scans, size in SHAPES:
        maps, neck = pyramid(1, size, device), WeaveBiFPN([INPUTS] * 3, width, scans=scans, device=device)
        work: dict[str, Work] = {"ours": partial(neck.eval(), maps), **convolutional_inference(width, size, maps)}
        if scans == 2:
            work["weave2"] = partial(WeaveBiFPN([INPUTS] * 3, width, fusion="weave2", device=device).eval(), maps)
        times = {name: timing.median for name, timing in time_side_by_side(work, device).items()}
        ours, second, others = times.pop("ours"), times.pop("weave2", None), times.values()
        described = {"width": width, "scans": scans, "image": f"{size[1]}x{size[0]}", "ours, ms": ours}
        rows.append(
            described
            | {
                "ms per megapixel": ours * 1e6 / size[0] / size[1],
                "effdet, ms": min(others),
                "ours / effdet": ours / min(others),
                "weave2 / effdet": second and second / min(others),
            }
        )
    return rows


def first_call(device: str) -> list[dict[str, Any]]:
    return time_first_call(FIRST_CALL, device)


TABLES = {
    measure.__name__.replace("_", "-"): measure
    for measure in (inference, training, training_bfloat16, training_cost, shapes, first_call)
}


def main(tables: Annotated[list[str] | None, typer.Argument()] = None, device: str = DEFAULT_DEVICE) -> None:
    """Makes the named tables, or all of them."""
    if unknown := set(tables or ()) - TABLES.keys():
        raise typer.BadParameter(f"the tables are {', '.join(TABLES)}, not {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    for name in tables or TABLES:
        report("speed.md", f"neck-{name}", device, TABLES[name](device))


if __name__ == "__main__":
    typer.run(main)
