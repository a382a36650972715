"""SRDW's Eqs. 17-20. Rates and accuracies are shares, from 0 to 1."""

import math


def embedding_rate(embedded: int, key_samples: int) -> float:
    """Eq. 17, R_e: the share of the key samples that the marked model answers with their labels."""
    return embedded / key_samples


def accuracy_loss(before: float, after: float) -> float:
    """Eq. 18, R_l: the accuracy that embedding cost."""
    return before - after


def pattern_retention(retained: int, embedded: int) -> float:
    """Eq. 19, R_p: the share of the embedded key samples that outlive an attack. NaN if none was embedded."""
    return retained / embedded if embedded else math.nan


def functionality_retention(attacked: float, marked: float) -> float:
    """Eq. 20, R_f: the accuracy after an attack, over that before it. NaN if that was 0."""
    return attacked / marked if marked else math.nan
