"""Photos and boxes as the square batches that effdet takes."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageOps
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from torchvision.transforms.functional import normalize, to_tensor

from .coco import Photo

MEAN_COLOUR = tuple(round(255 * mean) for mean in IMAGENET_DEFAULT_MEAN)


def _on_canvas(image: Image.Image, scale: float, size: int, corner: tuple[int, int] = (0, 0)) -> Tensor:
    """The normalised `size` x `size` window at `corner` of the scaled image."""
    canvas = Image.new("RGB", (size, size), MEAN_COLOUR)
    scaled = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    canvas.paste(scaled, (-corner[0], -corner[1]))
    return normalize(to_tensor(canvas), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


class TrainingSet(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Randomly flipped, scaled and cropped images, with `y1 x1 y2 x2` boxes and class numbers from 1."""

    def __init__(self, photos: list[Photo], classes: Sequence[str], size: int, jitter: tuple[float, float]) -> None:
        self.photos, self.size, self.jitter = photos, size, jitter
        self.numbers = {name: number for number, name in enumerate(classes, 1)}

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        photo = self.photos[index]
        image, objects = photo.open(), [box for box in photo.boxes if not box.is_crowd]
        boxes = torch.tensor([box.xywh for box in objects], dtype=torch.float32).reshape(-1, 4)
        numbers = torch.tensor([self.numbers[box.name] for box in objects], dtype=torch.long)
        flip, zoom, *shift = torch.rand(4).tolist()
        if flip < 0.5:
            image = ImageOps.mirror(image)
            boxes[:, 0] = image.width - boxes[:, 0] - boxes[:, 2]
        low, high = self.jitter
        scale = (low + zoom * (high - low)) * self.size / max(image.size)
        left, top = (int(at * max(0, side * scale - self.size)) for at, side in zip(shift, image.size, strict=True))
        corners = torch.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        corners = corners.clamp(min=0).minimum(torch.tensor(image.size))
        corners = (corners * scale - torch.tensor([left, top])).clamp(0, self.size)
        has_area = (corners[:, 1] > corners[:, 0]).all(1)
        return _on_canvas(image, scale, self.size, (left, top)), corners[has_area].flip(2).flatten(1), numbers[has_area]


def collate(samples: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, dict[str, Tensor]]:
    """Pads each image's objects to the batch's most, with the class -1 that effdet skips."""
    images, boxes, numbers = map(list, zip(*samples, strict=True))
    return torch.stack(images), {"bbox": pad_sequence(boxes, True), "cls": pad_sequence(numbers, True, -1)}


class EvaluationSet(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    """Whole images, with what effdet needs to give boxes in their original pixels."""

    def __init__(self, photos: list[Photo], size: int) -> None:
        self.photos, self.size = photos, size

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        image = self.photos[index].open()
        scale = self.size / max(image.size)
        original = {"img_scale": torch.tensor(1 / scale), "img_size": torch.tensor(image.size)}
        return _on_canvas(image, scale, self.size), original
