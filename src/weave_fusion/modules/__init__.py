"""Layers: SS2D, WMF, the baseline fusions and the necks."""
