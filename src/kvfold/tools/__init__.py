"""Planning, tuning, evaluation, calibration, simulation and offline batch jobs."""
