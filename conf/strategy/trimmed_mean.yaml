name: trimmed_mean
