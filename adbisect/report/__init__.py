"""Bug reports: reduce, check and twins in sequence, written as Markdown, JSON and SARIF."""
