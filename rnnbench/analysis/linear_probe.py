"""Ridge regression from one matrix of features to many targets, each with its own penalty."""

from functools import cached_property

import torch
from torch import Tensor

PENALTIES = torch.cat([torch.tensor([torch.inf]), 10 ** torch.arange(1, -13.5, -0.5)]).double()
"""Relative to the largest eigenvalue. A linear reservoir keeps its oldest inputs in directions of tiny variance."""
MIN_EIGENVALUE = 1e-14
"""Relative to the largest. Smaller ones are the rounding error of a float32 state."""
CLIP_FACTOR = 2
"""Features and predictions are clipped at this multiple of their largest training deviation. Otherwise a few states
from a heavy tail would determine the error. It is too wide to improve a linear fit of ordinary values."""
MAX_LEVERAGE = 0.999
MIN_STANDARD_ERRORS = 1.5


class LinearProbe:
    """It is fitted to the first `train_count` rows of `features`, and scored on the other rows.

    The training rows alone determine the standardisation and each target's penalty.
    """

    def __init__(self, features: Tensor, train_count: int) -> None:
        self.train_count = train_count
        features = features.double() - features[:train_count].double().mean(0)
        scale = features[:train_count].square().mean(0).sqrt()
        features = features[:, scale > 0] / scale[scale > 0]
        limits = CLIP_FACTOR * features[:train_count].abs().amax(0)
        features = features.clamp(-limits, limits)
        eigenvalues, eigenvectors = torch.linalg.eigh(features[:train_count].T @ features[:train_count])
        spectrum = eigenvalues / eigenvalues[-1:]
        # A fit with as many components as rows would leave no residual from which to estimate its error.
        selected = (spectrum > MIN_EIGENVALUE).nonzero()[-(3 * train_count // 4) :, 0]
        whitened = features @ (eigenvectors[:, selected] / eigenvalues[selected].sqrt())
        self.train_basis, self.test_basis = whitened.float().tensor_split([train_count])
        """The columns of `train_basis` are orthonormal, so ridge regression shrinks each coefficient separately."""
        self.shrinkage = (spectrum[selected] / (spectrum[selected] + PENALTIES[:, None])).float()
        """(penalties, components)"""

    @cached_property
    def _leverages(self) -> Tensor:
        """The (training rows, penalties) diagonal of the hat matrix, with the intercept."""
        return torch.mm(self.train_basis.square(), self.shrinkage.T) + 1 / self.train_count

    def score_classes(self, labels: Tensor) -> tuple[float, float]:
        """Return the test accuracy of a regression on the one-hot `labels`, and that of the commonest class.

        Generalised cross-validation (Golub, Heath and Wahba 1979) chooses the penalty, since it needs no predictions,
        which would be slow for a large vocabulary.
        """
        train_labels, test_labels = labels.tensor_split([self.train_count])
        classes, indices, counts = train_labels.unique(return_inverse=True, return_counts=True)
        priors = counts / self.train_count
        coefficients = torch.zeros(len(classes), self.train_basis.shape[1]).index_add_(0, indices, self.train_basis)
        explained = (self.shrinkage * (2 - self.shrinkage)) @ coefficients.square().sum(0)
        residual = ((counts * (1 - priors)).sum() - explained).clamp(min=0)
        best = (residual / (self.train_count - 1 - self.shrinkage.sum(1)) ** 2).argmin()
        scores = priors + self.test_basis @ (self.shrinkage[best] * coefficients).T
        is_correct, is_commonest = classes[scores.argmax(1)] == test_labels, classes[counts.argmax()] == test_labels
        return float(is_correct.double().mean()), float(is_commonest.double().mean())

    def score_reals(self, values: Tensor) -> float | None:
        """Return the test R² for `values`, relative to their training mean, or None if they are constant.

        Leave-one-out cross-validation chooses the penalty. Unless that is significantly better than the training mean,
        the mean is the prediction.
        """
        centred = (values.double() - values[: self.train_count].double().mean()).float()
        train_values, test_values = centred[:, None].tensor_split([self.train_count])
        if (values == values[0]).all() or not test_values.any():
            return None
        limit = CLIP_FACTOR * train_values.abs().max()
        coefficients = self.shrinkage.T * (self.train_basis.T @ train_values)
        left_out = train_values - (train_values - self.train_basis @ coefficients) / (1 - self._leverages)
        # A row with a leverage near 1 is fitted exactly, and its quotient is rounding error that could look accurate.
        left_out = left_out.clamp(-limit, limit).where(self._leverages < MAX_LEVERAGE, limit)
        gains = train_values.square() - (train_values - left_out).square()
        best = gains.sum(0).argmax()
        if gains[:, best].sum() < MIN_STANDARD_ERRORS * gains[:, best].norm():
            return 0.0
        predicted = (self.test_basis @ coefficients[:, best, None]).clamp(-limit, limit)
        return float(1 - (test_values - predicted).square().sum() / test_values.square().sum())
