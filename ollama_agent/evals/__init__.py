"""Measure how often an agent is right, on cases or on its own recordings."""

from .cases import Case, ExpectedCall, load_cases
from .report import Comparison, Evaluation, ModelScore, Trial, load_evaluation
from .run import evaluate

__all__ = [
    "Case",
    "Comparison",
    "Evaluation",
    "ExpectedCall",
    "ModelScore",
    "Trial",
    "evaluate",
    "load_cases",
    "load_evaluation",
]
