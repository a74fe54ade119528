"""Maps a model's probability of a change to the frequency with which such changes are right."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_EPSILON = 1e-7  # float32 resolves probabilities no closer to 1
_NEWTON_STEPS = 50
_PRIOR_STRENGTH = 1.0  # keeps the fit near the identity on a small or faultless dev split


class Calibration(NamedTuple):
    """Beta calibration (Kull et al. 2017): sigmoid(a ln p - b ln(1 - p) + c). The defaults are the identity."""

    a: float = 1.0
    b: float = 1.0
    c: float = 0.0

    def calibrate_probabilities(self, probabilities: Float[Any, "change"]) -> Float[np.ndarray, "change"]:
        """The calibrated confidence of each of `probabilities`. The map never decreases."""
        return np.exp(-np.logaddexp(0, -_compute_features(probabilities) @ np.array(self)))


def fit_calibration(probabilities: Float[Any, "change"], is_correct: Bool[Any, "change"]) -> Calibration:
    """The most likely calibration of these outcomes."""
    features, weights = _compute_features(probabilities), np.array(Calibration())
    is_free = np.ones(3, bool)  # a negative slope is held at 0, and the others are fitted again
    while True:
        weights[is_free] = _fit_logistic_regression(features[:, is_free], is_correct, np.array(Calibration())[is_free])
        if (weights[:2] >= 0).all():
            return Calibration(*weights.tolist())
        index = weights[:2].argmin()
        weights[index], is_free[index] = 0, False


def _fit_logistic_regression(
    features: Float[np.ndarray, "change weight"], is_correct: Bool[Any, "change"], prior: Float[np.ndarray, "weight"]
) -> Float[np.ndarray, "weight"]:
    """Newton's method from zero, where the curvature is largest, so that the first steps are short."""
    weights = np.zeros_like(prior)
    for _ in range(_NEWTON_STEPS):
        predicted = np.exp(-np.logaddexp(0, -features @ weights))
        gradient = features.T @ (predicted - is_correct) + _PRIOR_STRENGTH * (weights - prior)
        hessian = (features.T * predicted * (1 - predicted)) @ features + _PRIOR_STRENGTH * np.eye(len(prior))
        weights -= np.linalg.solve(hessian, gradient)
    return weights


def _compute_features(probabilities: Float[Any, "change"]) -> Float[np.ndarray, "change 3"]:
    clipped = np.clip(np.asarray(probabilities, float), _EPSILON, 1 - _EPSILON)
    return np.column_stack([np.log(clipped), -np.log1p(-clipped), np.ones_like(clipped)])
