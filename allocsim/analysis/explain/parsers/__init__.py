"""From pasted text to figures. Nothing here judges what the figures mean."""
