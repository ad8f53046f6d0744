"""The search for a run's best settings: `sparseloom tune` and `sl.tune`."""
