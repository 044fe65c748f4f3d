"""How reports are written: as text for a terminal or as Markdown, and as HTML pages."""
