"""The data flow of an audit, with one module for each stage."""
