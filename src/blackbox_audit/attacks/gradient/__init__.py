"""White-box attacks."""
