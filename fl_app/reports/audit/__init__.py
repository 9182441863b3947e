"""The report of an audit: what each protection costs, and what still leaks."""
