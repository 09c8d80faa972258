"""Keep writes safe: approval, the ledger, and whether a write has failed or is unknown."""
