"""What a council's decision permits: capabilities, their records and their enforcement."""
