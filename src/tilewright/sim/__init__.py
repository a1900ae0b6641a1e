"""The simulator: it runs IR on NumPy arrays, and judges the run.

Races are found by happens-before, so a verdict does not depend on the order that the simulator chose.
"""

from tilewright.sim.verdicts import Deadlock, OutOfBounds, Race, Uninitialised

__all__ = ["Deadlock", "OutOfBounds", "Race", "Uninitialised"]
