"""Sends a photo through a timm backbone and WeaveBiFPN, and draws which input pixels reach one output pixel."""

from pathlib import Path
from timeit import repeat
from typing import Annotated, Any

import torch
import typer
from matplotlib import cbook, colors
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from weave_fusion import TimmFeatures, WeaveBiFPN, backend_for

BACKBONE = "resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NECKS: dict[str, dict[str, Any]] = {
    "BiFPN with a weighted sum": {"fusion": "sum"},
    'WeaveBiFPN, init="paper"': {"init": "paper"},
    'WeaveBiFPN, init="mamba"': {"init": "mamba"},
}

app = typer.Typer(add_completion=False)


@torch.no_grad()
def milliseconds(module: nn.Module, x: Tensor | list[Tensor]) -> float:
    return 1e3 * min(repeat(lambda: module(x)[-1].cpu(), number=1, repeat=10))


def influence(model: nn.Module, image: Tensor) -> Tensor:
    """How strongly each input pixel moves the finest level's centre pixel, relative to the strongest."""
    finest = model(image.requires_grad_())[0]
    centre = finest[0, :, finest.shape[2] // 2, finest.shape[3] // 2]
    strength = torch.autograd.grad(centre.square().sum(), image)[0][0].norm(dim=0).cpu()
    return strength / strength.max()


def draw(photo: Image.Image, influences: dict[str, Tensor], output: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(influences), subplot_kw={"xticks": [], "yticks": []})
    first.imshow(photo)
    first.plot(photo.width / 2, photo.height / 2, "c+", markersize=16, markeredgewidth=2)
    first.set_title("The output pixel")
    for axes, (title, strength) in zip(others, influences.items(), strict=True):
        shown = axes.imshow(strength.clamp(min=1e-9).numpy(), cmap="inferno", norm=colors.LogNorm(1e-9, 1))
        axes.set_title(title)
    figure.colorbar(shown, ax=others, label="influence of each input pixel (untrained necks)")
    figure.savefig(output, dpi=90)


@app.command(help=__doc__)
def main(
    output: Annotated[Path, typer.Option(dir_okay=False, help="Where to save the picture.")] = Path("influence.png"),
    pretrained: Annotated[bool, typer.Option(help="Download the backbone's ImageNet weights.")] = True,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    torch.manual_seed(0)
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    image = normalize(to_tensor(photo), IMAGENET_MEAN, IMAGENET_STD)[None].to(device, memory_format=torch.channels_last)
    backbone = TimmFeatures(BACKBONE, pretrained=pretrained).to(device).eval().requires_grad_(False)
    features = backbone(image)
    neck = WeaveBiFPN(backbone.channels, device=device).eval().requires_grad_(False)
    print(f"photo: {list(image.shape)}, backbone: {BACKBONE}. The first run compiles the kernels.")
    for stride, feature, level in zip(backbone.strides, features, neck(features), strict=True):
        print(f"stride {stride:2}: {list(feature.shape)} -> {list(level.shape)}")
    print(f"back end: {backend_for(image)}")
    print(f"time: backbone {milliseconds(backbone, image):.1f} ms, neck {milliseconds(neck, features):.1f} ms")
    necks = {title: WeaveBiFPN(backbone.channels, device=device, **options) for title, options in NECKS.items()}
    draw(
        photo, {title: influence(nn.Sequential(backbone, neck.eval()), image) for title, neck in necks.items()}, output
    )
    print(f"influence of the input pixels on one output pixel: {output}")


if __name__ == "__main__":
    app()
