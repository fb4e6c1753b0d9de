"""What the user's own source says: which lines never ran, and what depends on a rank or a value."""
