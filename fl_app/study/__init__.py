"""Questions that take several runs: comparisons, sweeps, audits and their reports."""
