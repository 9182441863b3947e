"""The pages of `fl-app console`. They show what the commands show, and do what those do."""
