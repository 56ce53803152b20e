"""The mapping from 16-bit and floating-point values to the 8 bits that detectors take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

TO_AMPLITUDE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda values: values,
    "power": lambda values: np.sqrt(values.clip(min=0)),
    "db": lambda values: 10 ** (values / 20),
}

_BLACK_PERCENTILE = 0.1
_WHITE_PERCENTILE = 99.5
_MIN_WHITE_TO_MEDIAN_RATIO = 6


@dataclass(frozen=True)
class ContrastStretch:
    """A linear mapping of values from `black` to `white` onto uint8 0 to 255."""

    black: float
    white: float

    @classmethod
    def fit(cls, values: np.ndarray) -> "ContrastStretch":
        """Estimate the range from a sample of finite `values`."""
        black, median, upper_percentile = np.percentile(values, [_BLACK_PERCENTILE, 50, _WHITE_PERCENTILE])
        # Ships cover too few pixels to affect the percentile, which alone would saturate waves as well as ships.
        white = min(max(upper_percentile, black + _MIN_WHITE_TO_MEDIAN_RATIO * (median - black)), values.max())
        if white == black:  # a constant background
            black, white = values.min(), values.max()
        return cls(float(black), float(white if white > black else black + 1))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map `values` to uint8."""
        scaled = (values.clip(self.black, self.white) - self.black) * (255 / (self.white - self.black))
        return np.nan_to_num(scaled, copy=False).round().astype(np.uint8)
