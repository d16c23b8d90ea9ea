"""Weave Mamba Fusion for PyTorch detectors."""

from weave_fusion.hosts import GatedNeck, TimmFeatures, TimmPyramid, swap_neck
from weave_fusion.modules.authors import load_authors_state
from weave_fusion.modules.fusions import FUSIONS, build_fusion
from weave_fusion.modules.necks import NECKS, Neck, WeaveBiFPN, WeaveFPN, WeavePANet
from weave_fusion.modules.node import FusionNode
from weave_fusion.modules.ss2d import SS2D, no_decay_parameters
from weave_fusion.modules.weave import Deweave, Weave
from weave_fusion.modules.wmf import WMF
from weave_fusion.ops.backends import backend_for, use_backend
from weave_fusion.ops.selective_scan import selective_scan
from weave_fusion.ops.weave import deweave, weave

__all__ = [
    "FUSIONS",
    "NECKS",
    "SS2D",
    "WMF",
    "Deweave",
    "FusionNode",
    "GatedNeck",
    "Neck",
    "TimmFeatures",
    "TimmPyramid",
    "Weave",
    "WeaveBiFPN",
    "WeaveFPN",
    "WeavePANet",
    "backend_for",
    "build_fusion",
    "deweave",
    "load_authors_state",
    "no_decay_parameters",
    "selective_scan",
    "swap_neck",
    "use_backend",
    "weave",
]
