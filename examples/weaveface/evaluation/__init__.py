"""Average precision by the protocols of WIDER FACE, AFW and PASCAL Faces."""

from pathlib import Path

from weaveface.errors import InputError
from weaveface.evaluation import afw, wider
from weaveface.evaluation.detections import read_detections
from weaveface.evaluation.matching import Curve, Score

__all__ = ["Curve", "Score", "evaluate"]


def evaluate(predictions: str | Path, ground_truth: str | Path, subset: bool = False) -> Score:
    """Scores a folder of WIDER FACE files, or one list of detections. The ground truth decides the protocol.

    It is the folder of WIDER FACE's `.mat` files, a label file, or the `.mat` file of AFW or PASCAL Faces.
    With `subset`, only the images that `predictions` names are counted.
    """
    predictions, ground_truth = Path(predictions), Path(ground_truth)
    protocol = afw if ground_truth.suffix.lower() == ".mat" else wider
    truth = protocol.read_truth(ground_truth)
    detections = read_detections(predictions)
    if unknown := sorted(detections.keys() - truth.keys()):
        raise InputError(f"{ground_truth} lacks {len(unknown):,} images of {predictions}, such as {unknown[0]!r}")
    if subset:
        truth = {name: truth[name] for name in detections}
    # A list has no line for an image in which nothing was found, so there a missing name is an ordinary miss.
    elif predictions.is_dir() and (missing := sorted(truth.keys() - detections.keys())):
        raise InputError(
            f"{predictions} has no file for {len(missing):,} of {len(truth):,} images, such as {missing[0]!r}: "
            "add them, or pass --subset to score only the others"
        )
    return Score(protocol.curves(detections, truth), len(truth), len(truth) - len(detections))
