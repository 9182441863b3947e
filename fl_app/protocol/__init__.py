"""What the server asks and what nodes answer: messages, queries and summable metrics."""
