"""WMF necks in other packages' detectors. Each of those packages is imported only when it is used."""

from weave_fusion.hosts.attached import attach_neck
from weave_fusion.hosts.gated import GatedNeck
from weave_fusion.hosts.judge import closed_gates, wmf_share
from weave_fusion.hosts.pretrained import from_pretrained
from weave_fusion.hosts.swap import remove_neck, swap_neck
from weave_fusion.hosts.timm import TimmFeatures, TimmPyramid

__all__ = [
    "GatedNeck",
    "TimmFeatures",
    "TimmPyramid",
    "attach_neck",
    "closed_gates",
    "from_pretrained",
    "remove_neck",
    "swap_neck",
    "wmf_share",
]
