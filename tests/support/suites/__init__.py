"""Tests that run on the simulated device and on a real one alike."""
