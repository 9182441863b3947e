"""Pages, charts and their wording."""
