"""A measured value with its uncertainty: a confidence interval for one seed, a standard deviation for several."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

Unit = Literal["rate", "difference", "count", "float"]
_SCALE_AND_FORMAT = {"rate": (100, ".1f"), "difference": (100, "+z.1f"), "count": (1, ",.0f"), "float": (1, ".3f")}
_INTERVAL_FIELDS = {
    "defense_accuracy": ("ci_low", "ci_high"),
    "accuracy": ("ci_low", "ci_high"),
    "robust_accuracy": ("robust_low", "robust_high"),
    "paired_improvement": ("paired_low", "paired_high"),
    "clean_accuracy": ("clean_low", "clean_high"),
}


@dataclass(frozen=True)
class Estimate:
    value: float
    unit: Unit
    seed_count: int = 1
    interval: tuple[float, float] | None = None  # 95%; over several seeds, the mean of their intervals
    standard_deviation: float | None = None

    @property
    def low(self) -> float:
        return self.interval[0] if self.interval else self.value

    @property
    def high(self) -> float:
        return self.interval[1] if self.interval else self.value

    @property
    def value_text(self) -> str:
        return self._format_number(self.value)

    @property
    def uncertainty_text(self) -> str:
        if self.standard_deviation is not None:
            is_constant_count = self.unit == "count" and not self.standard_deviation
            return "" if is_constant_count else f"± {self._format_number(self.standard_deviation).lstrip('+')}"
        return f"[{self._format_number(self.low)}, {self._format_number(self.high)}]" if self.interval else ""

    @property
    def error_bar(self) -> tuple[float, float]:
        if self.standard_deviation is not None:
            return self.value - self.standard_deviation, self.value + self.standard_deviation
        return self.low, self.high

    def _format_number(self, number: float) -> str:
        scale, format_spec = _SCALE_AND_FORMAT[self.unit]
        return format(scale * number, format_spec)

    def __str__(self) -> str:
        return f"{self.value_text} {self.uncertainty_text}".strip()


def estimate_field(records: Iterable[Mapping[str, Any]], field: str, unit: Unit = "rate") -> Estimate | None:
    """Aggregate `field` over `records` that differ only in their seeds. Return None if no record has a value."""
    records = [record for record in records if record.get(field) is not None]
    values = [float(record[field]) for record in records]
    if not values:
        return None
    interval = None
    if field in _INTERVAL_FIELDS:
        low, high = (fmean(record[name] for record in records) for name in _INTERVAL_FIELDS[field])
        interval = low, high
    return Estimate(fmean(values), unit, len(values), interval, stdev(values) if len(values) > 1 else None)


def get_value_or_zero(estimate: Estimate | None) -> float:
    return estimate.value if estimate else 0.0


def format_percent(rate: Estimate | None) -> str:
    return f"{rate.value_text}% {rate.uncertainty_text}".strip() if rate else "not measured"
