"""What the command line may use of this package."""

from resil.drill._confinement import can_confine
from resil.drill._drill import Drill, Result
from resil.drill._trace import FAULTS, USUAL_FAULTS

__all__ = ["FAULTS", "USUAL_FAULTS", "Drill", "Result", "can_confine"]
