"""Backbones from timm and CLIP, necks, and the stage-by-stage forward pass of any backbone."""
