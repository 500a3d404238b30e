"""Where bytes come from and go to. Every reader in the package gets its bytes here."""
