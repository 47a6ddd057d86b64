"""Shows what a run did: the IR in each format, and findings told as stories."""
