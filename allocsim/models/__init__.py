"""Models of the allocators and of the cards, and the ledger that they fill in."""
