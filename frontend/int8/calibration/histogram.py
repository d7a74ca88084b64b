"""The range that each channel of an activation needs, from one pass over the samples."""

import torch
from torch import Tensor

from ..passes.recipe import HIGHEST

_BINS_PER_OCTAVE, _BINS = 4, 96
_CHUNK = 2**22  # elements that are counted at a time, which bounds the memory


class Histogram:
    """For each channel, how large its values of each sign are, in logarithmic bins down from the largest so far.

    Each sample counts in inverse proportion to its energy. A range is then chosen for the samples' relative errors, and
    one sample with an outlier cannot outvote the others.
    """

    def __init__(self, channels: int, device: torch.device) -> None:
        self._peaks = torch.zeros(2, channels, device=device)
        self._tops = torch.full((2, channels), -1000, device=device)  # the first bin's edge, in bins above 1
        self._counts = torch.zeros(2, channels, _BINS, dtype=torch.float64, device=device)

    def add(self, values: Tensor) -> None:
        """Count finite values, given as `[samples, channels, pixels]`."""
        for chunk in values.split(max(1, _CHUNK // values[0].numel())):
            self._add(chunk.float())

    def limits(self) -> Tensor:
        """The magnitudes at which to clip each channel's negative and its positive values, for the least error."""
        steps = torch.arange(_BINS, dtype=torch.float64, device=self._counts.device)
        edges = 2 ** (-steps / _BINS_PER_OCTAVE)
        centres = (edges * 2 ** (-0.5 / _BINS_PER_OCTAVE))[:, None]
        rounding = torch.minimum(centres**2, (edges / HIGHEST) ** 2 / 12)
        errors = self._counts @ torch.where(centres > edges, (centres - edges) ** 2, rounding)
        best = 2 ** ((self._tops - errors.argmin(2)).double() / _BINS_PER_OCTAVE)
        return torch.minimum(best, self._peaks.double()).cpu()

    def _add(self, values: Tensor) -> None:
        self._raise_peaks(torch.stack([-values.amin((0, 2)), values.amax((0, 2))]))
        channels = values.shape[1]
        rows = torch.arange(channels, device=values.device, dtype=torch.int32)[:, None] + (values > 0).int() * channels
        tops = torch.where(values > 0, self._tops[1, :, None].float(), self._tops[0, :, None].float())
        bins = (tops - values.abs().log2() * _BINS_PER_OCTAVE).clamp(0, _BINS - 1).int()
        energies = torch.linalg.vector_norm(values, dim=(1, 2), keepdim=True, dtype=torch.float64) ** 2
        weights = torch.where(values == 0, 0, 1 / energies)  # zeros are exact with any scale
        self._counts.view(-1).index_add_(0, (rows * _BINS + bins).flatten(), weights.flatten())

    def _raise_peaks(self, peaks: Tensor) -> None:
        """Move the counts down by as many bins as the largest values have grown."""
        self._peaks = self._peaks.maximum(peaks)
        tops = self._tops.maximum((self._peaks.log2() * _BINS_PER_OCTAVE).ceil().clamp(min=-1000).long())
        places = torch.arange(_BINS, device=tops.device) + (tops - self._tops)[..., None]
        self._counts = torch.zeros_like(self._counts).scatter_add_(2, places.clamp(max=_BINS - 1), self._counts)
        self._tops = tops
