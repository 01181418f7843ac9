"""A crystal of ions in OpenMM, which makes a context of its own. It leaves `result`, and the context."""

import itertools

import numpy
import openmm
from openmm import unit

SIDE, SPACING = 16, 0.33  # ions, and nanometres

sites = list(itertools.product(range(SIDE), repeat=3))
system, force = openmm.System(), openmm.NonbondedForce()
system.setDefaultPeriodicBoxVectors(*(openmm.Vec3(*row) for row in numpy.eye(3) * SIDE * SPACING))
force.setNonbondedMethod(openmm.NonbondedForce.PME)
for site in sites:
    system.addParticle(30)
    force.addParticle(0.5 if sum(site) % 2 else -0.5, 0.3, 0.5)
system.addForce(force)

integrator, platform = openmm.VerletIntegrator(0.002), openmm.Platform.getPlatformByName("CUDA")
context = openmm.Context(system, integrator, platform, {"Precision": "double", "DeterministicForces": "true"})
context.setPositions(numpy.array(sites) * SPACING + numpy.random.default_rng(0).normal(0, 0.01, (SIDE**3, 3)))
result = []
for _ in range(4):
    integrator.step(10)
    result.append(context.getState(energy=True).getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole))
