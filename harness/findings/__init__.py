"""The ledger, causes and saved cases. No torch."""
