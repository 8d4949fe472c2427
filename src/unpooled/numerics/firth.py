"""Firth's penalty, half the log determinant of the information, from sums that one round can fetch."""

from dataclasses import replace

import numpy as np

from unpooled.numerics.linalg import Floats, Mask, inverse
from unpooled.numerics.newton import Point


def penalised(point: Point, slopes: Floats, curvature: Floats, active: Mask) -> Point:
    """Add the penalty to a point.

    `slopes[c]` is the information's derivative in coefficient c, which makes the loss and the score exact.
    `curvature` is its second derivative traced against a recent inverse; being stale only slows the steps.
    """
    covariance = inverse(point.information, active)
    turned = covariance @ slopes
    flat, transposed = turned.reshape(len(slopes), -1), turned.transpose(0, 2, 1).reshape(len(slopes), -1)
    information = point.information + (flat @ transposed.T - curvature) / 2
    return replace(
        point,
        loss=point.loss - np.linalg.slogdet(point.information[np.ix_(active, active)])[1] / 2,
        score=point.score + np.trace(turned, axis1=1, axis2=2) / 2,
        information=information * np.outer(active, active),
    )
