"""Results as text for a terminal. Each report returns lines, and computes nothing."""
