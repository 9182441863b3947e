"""Questions that take several runs: comparisons, sweeps and audits."""
