"""The style bank: a safetensors file with the styles, their prompts and the config values that they depend on."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.config import CfgNode
from torch import Tensor

from dgod_d2.checkpoint.run_directory import BANK_FILE, STYLES_STAGE, get_stage_directory
from dgod_d2.checkpoint.run_state import read_run_state
from dgod_d2.checkpoint.serialization import read_checkpoint
from dgod_d2.errors import DGODError
from dgod_d2.files import atomic_write
from dgod_d2.methods.secot.config import get_style_layer

BANK_VERSION = 1
_METADATA_KEY = "dgod_style_bank"
_CHECKSUM_FIELD = "tensor_crc32"  # safetensors has no checksum of its own


@dataclass(frozen=True)
class StyleBank:
    """N learned styles of P parameters each. Checkpoints store the fields under these names."""

    styles: Tensor  # [N, P]
    source_text: Tensor  # [D], the embedding of the source domain's description
    # "format_version", "learnt_for", "settings", and for each style its "prompt" and CLIP similarities
    about: dict[str, Any]

    def save(self, path: Path) -> None:
        """Write the bank to `path` atomically, with a checksum."""
        tensors = {"styles": self.styles.contiguous(), "source_text": self.source_text.contiguous()}
        metadata = self.about | {_CHECKSUM_FIELD: self.compute_checksum()}
        with atomic_write(path) as stream:
            stream.write(safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(metadata)}))

    def compute_checksum(self) -> int:
        """The CRC-32 of `styles` and `source_text` as float32."""
        return zlib.crc32(torch.cat([self.styles.flatten(), self.source_text]).detach().float().cpu().numpy())

    def check_compatibility(self, cfg: CfgNode, origin: Any) -> None:
        """Raise `DGODError`, naming `origin`, unless the format version and the compatibility keys match `cfg`."""
        if (version := self.about["format_version"]) > BANK_VERSION:
            raise DGODError(f"The style bank in {origin} has format version {version}; upgrade dgod_d2 to read it.")
        stored = self.about["learnt_for"]
        for key, value in get_compatibility_keys(cfg).items():
            if stored.get(key) != value:
                raise DGODError(f"The style bank in {origin} was learned for {key} {stored.get(key)}, not {value}.")


def get_compatibility_keys(cfg: CfgNode) -> dict[str, str]:
    """Return the config values that a bank and a run must agree on. Pixel styles suit every backbone and layer."""
    keys = {"DGOD.SECOT.STYLES.SPACE": cfg.DGOD.SECOT.STYLES.SPACE, "DGOD.CLIP.NAME": cfg.DGOD.CLIP.NAME}
    if layer := get_style_layer(cfg):
        keys |= {"DGOD.CLIP.PRETRAINED": cfg.DGOD.CLIP.PRETRAINED, "DGOD.SECOT.LAYER": layer}
    return keys


def read_bank(cfg: CfgNode, path: str | Path) -> StyleBank:
    """Read a bank file, or the bank of a checkpoint or run directory. Raises `DGODError` unless it matches `cfg`."""
    path = Path(path).expanduser()
    if path.is_dir():
        candidates = (
            read_run_state(path).checkpoint,
            get_stage_directory(path, STYLES_STAGE) / BANK_FILE,
            path / BANK_FILE,
        )
        if not (bank_path := next((candidate for candidate in candidates if candidate and candidate.is_file()), None)):
            raise DGODError(f"{path} holds no style bank. Give the directory of the run that learned one.")
        path = bank_path
    try:
        if path.suffix == ".pth":
            bank = StyleBank(**read_checkpoint(path)["trainer"]["hooks"]["StyleStage"])
        else:
            with safetensors.safe_open(path, "pt") as file:
                metadata = json.loads(file.metadata()[_METADATA_KEY])
                checksum = metadata.pop(_CHECKSUM_FIELD, None)
                bank = StyleBank(file.get_tensor("styles"), file.get_tensor("source_text"), metadata)
            if checksum not in (None, bank.compute_checksum()):
                raise DGODError(f"The style bank {path} is damaged: its tensors fail their CRC-32.")
        bank.check_compatibility(cfg, path)
    except OSError as error:
        raise DGODError(f"Cannot read the style bank {path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DGODError(f"{path} holds no style bank, or is damaged.") from error
    if not len(bank.styles) or not torch.isfinite(bank.styles).all():
        raise DGODError(f"The style bank {path} is empty or not finite.")
    return bank
