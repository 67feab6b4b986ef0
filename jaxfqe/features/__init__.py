"""Built-in features for `Linear`, scaled from the data."""

from jaxfqe.features.base import FeatureMap, Features
from jaxfqe.features.encoder import Encoder
from jaxfqe.features.indicators import OneHot, TileCoding
from jaxfqe.features.kernels import RadialBasis, RandomFourier
from jaxfqe.features.polynomial import Polynomial
from jaxfqe.features.splines import Splines

__all__ = [
    "Encoder",
    "FeatureMap",
    "Features",
    "OneHot",
    "Polynomial",
    "RadialBasis",
    "RandomFourier",
    "Splines",
    "TileCoding",
]
