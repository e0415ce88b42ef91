"""Run many episodes at once: the scheduler, time limits, and failures and outages."""
