"""The words by which each of our files is told from any other."""

KEY_FORMAT = "srdw-fast key"
RECEIPT_MAGIC = b"SRDWRCPT"
SIGNATURE_MAGIC = b"SRDWSIGN"
LEDGER_FORMAT = "srdw-fast ledger 1"
ORIGIN_FORMAT = "srdw-fast origin 1"
COMMITMENT_FORMAT = "srdw-fast commitment"
