"""`fastragen diagnose`: look for collapse in any trainer's logged rollouts."""
