"""Tables, figures and HTML, generated from stored results only. This package imports no torch."""
