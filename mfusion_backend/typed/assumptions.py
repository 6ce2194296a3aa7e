"""What one trace read of its call, beyond the properties that the signature fixes."""

from dataclasses import dataclass, field

from mfusion_backend.typed.errors import TraceError
from mfusion_backend.typed.variant import Domain, Point


@dataclass
class Assumptions:
    """Each set holds indices of inputs."""

    reads_grad_mode: bool = False
    reads_tensor_identity: bool = False
    reads_container_type: bool = False
    reads_float_type: bool = False  # `isinstance` tells an int from a float
    promotes_by_float: bool = False  # the dtype of a result would differ for an int
    requires_grad_reads: set[int] = field(default_factory=set)
    violation: TraceError | None = None

    def restrict_domain(self, domain: Domain, point: Point) -> Domain:
        flags = tuple((x, x in point.requiring_grad) for x in sorted(self.requires_grad_reads))
        return domain._replace(
            grad_enabled=point.grad_enabled if self.reads_grad_mode else None,
            requires_grad=flags,
            aliases=point.aliases if self.reads_tensor_identity or point.aliases else None,
        )

    def record_violation(self, message: str) -> TraceError:
        """Return the error to raise. The tracer raises it again if the function catches it."""
        self.violation = self.violation or TraceError(message)
        return self.violation
