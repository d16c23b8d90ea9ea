"""WMF necks in other packages' detectors. Each of those packages is imported only when it is used."""

from weave_fusion.hosts.gated import GatedNeck
from weave_fusion.hosts.swap import swap_neck
from weave_fusion.hosts.timm import TimmFeatures, TimmPyramid

__all__ = ["GatedNeck", "TimmFeatures", "TimmPyramid", "swap_neck"]
