"""Weave Mamba Fusion for PyTorch detectors."""

from weave_fusion.hosts import (
    GatedNeck,
    TimmFeatures,
    TimmPyramid,
    attach_neck,
    closed_gates,
    from_pretrained,
    remove_neck,
    swap_neck,
    wmf_share,
)
from weave_fusion.modules.attention import ResidualCBAM
from weave_fusion.modules.authors import load_authors_state
from weave_fusion.modules.deformable import DCNv3
from weave_fusion.modules.fused import explain, use_fast_path
from weave_fusion.modules.fusions import FUSIONS, build_fusion
from weave_fusion.modules.necks import NECKS, Neck, WeaveBiFPN, WeaveFPN, WeavePANet
from weave_fusion.modules.node import FusionNode
from weave_fusion.modules.ss2d import SS2D, no_decay_parameters
from weave_fusion.modules.weave import Deweave, Weave
from weave_fusion.modules.wmf import WMF
from weave_fusion.modules.wmf2 import WMF2
from weave_fusion.ops.backends import KernelWarning, backend_for, use_backend
from weave_fusion.ops.node import release_memory
from weave_fusion.ops.selective_scan import selective_scan
from weave_fusion.ops.weave import deweave, weave

__version__ = "0.2.0.dev0"
__all__ = [
    "FUSIONS",
    "NECKS",
    "SS2D",
    "WMF",
    "WMF2",
    "DCNv3",
    "Deweave",
    "FusionNode",
    "GatedNeck",
    "KernelWarning",
    "Neck",
    "ResidualCBAM",
    "TimmFeatures",
    "TimmPyramid",
    "Weave",
    "WeaveBiFPN",
    "WeaveFPN",
    "WeavePANet",
    "attach_neck",
    "backend_for",
    "build_fusion",
    "closed_gates",
    "deweave",
    "explain",
    "from_pretrained",
    "load_authors_state",
    "no_decay_parameters",
    "release_memory",
    "remove_neck",
    "selective_scan",
    "swap_neck",
    "use_backend",
    "use_fast_path",
    "weave",
    "wmf_share",
]
