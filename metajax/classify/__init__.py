"""Labelling images from a few examples of each class."""

from metajax.classify.classifier import Classifier, Prediction, fit
from metajax.classify.models import Model, load

__all__ = ["Classifier", "Model", "Prediction", "fit", "load"]
