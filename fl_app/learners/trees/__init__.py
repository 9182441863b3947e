"""Boosted trees, grown from histograms that are summed over the federation."""
