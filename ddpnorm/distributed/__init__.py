"""Everything that talks between ranks."""
