"""What became of each graph."""

from collections import Counter
from dataclasses import dataclass

from .._plan import Plan
from ._decompositions import draw_mask
from ._lowering import SYMBOLIC, traced
from ._rules import aten
from ._schedule import Schedule

DRAWS = draw_mask._opoverload, aten.bernoulli.p  # the second drops whole channels or layers


@dataclass(frozen=True)
class Report:
    """One graph, for the shapes that it last ran with."""

    direction: str  # inference, forward or backward
    left_to_pytorch: Counter[tuple[str, str]]  # by op and reason
    dropout_masks: int  # which PyTorch's generator draws
    plans: list[Plan]  # one for each program
    peak_bytes: int
    compile_seconds: float

    def __str__(self) -> str:
        lines = [
            f"{self.direction}: {len(self.plans)} program(s), {self.peak_bytes / 2**20:.1f} MiB at the peak, "
            f"{self.left_to_pytorch.total()} op(s) left to PyTorch"
        ]
        lines += [f"  {count} x {op}: {reason}" for (op, reason), count in self.left_to_pytorch.most_common()]
        return "\n".join(lines)


def report_on(direction: str, schedule: Schedule, seconds: float) -> Report:
    ops = {node: why for node, why in schedule.split.refusals.items() if not isinstance(traced(node), SYMBOLIC)}
    left = Counter((str(node.target), why) for node, why in ops.items() if node.target not in DRAWS)
    plans = [segment.plan for segment in schedule.segments]
    return Report(direction, left, len(ops) - left.total(), plans, schedule.peak_bytes, seconds)
