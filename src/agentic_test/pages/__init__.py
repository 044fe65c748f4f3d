"""HTML pages: their templates, plots and highlighted differences."""
