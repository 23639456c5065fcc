"""Checks, times and executes instruction streams. It knows nothing of operators or of the compiler."""

from opdock_npu.simulator.machine import Simulation, StepReport
from opdock_npu.simulator.rules import ProgramError

__all__ = ["ProgramError", "Simulation", "StepReport"]
