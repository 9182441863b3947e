"""The report of an audit: what each protection costs, and what still leaks."""

from fl_app.reports.audit.summary import NO_PROOF, overview, page

__all__ = ["NO_PROOF", "overview", "page"]
