"""Tiny random models from real transformers configs."""

from tests.zoo.models import build_model, save_model
from tests.zoo.preprocessors import build_preprocessor
from tests.zoo.table import ZOO, Entry

__all__ = ["ZOO", "Entry", "build_model", "build_preprocessor", "save_model"]
